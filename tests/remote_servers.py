"""The `web_server` and `sftp_url` fixtures, which serve a temporary directory on loopback."""

import asyncio
import threading

import pytest

from tests.web_server import serve_directory


@pytest.fixture
def web_server(tmp_path):
    (tmp_path / "www").mkdir()
    with serve_directory(tmp_path / "www") as server:
        yield server


@pytest.fixture
def sftp_url(tmp_path, monkeypatch):
    """Yield the URL of `tmp_path / "sftp"`. The client finds no SSH keys and no agent."""
    import asyncssh

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    (root := tmp_path / "sftp").mkdir()

    class Authenticator(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return password == "dummy@password"

    async def listen():
        return await asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=Authenticator,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=bytes(root)),
        )

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(listen())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield f"sftp://tester:dummy%40password@127.0.0.1:{server.get_port()}"
    loop.call_soon_threadsafe(server.close)
