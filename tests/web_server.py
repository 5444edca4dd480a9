"""A web server on loopback that counts its traffic. The benchmarks use it too."""

import contextlib
import http.server
import re
import threading
import urllib.parse
from pathlib import Path


class WebServer(http.server.ThreadingHTTPServer):
    """Serves the files in `root`, without directory listings."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.root, self.url = Path(root), f"http://127.0.0.1:{self.server_port}"
        self.supports_ranges, self.missing_status = True, 404
        self.get_error_status = lambda target, headers: None
        self.responses = []
        """The (target, status, body size) of each response."""

    @property
    def sent_bytes(self):
        return sum(size for _, _, size in self.responses)

    @property
    def missing_count(self):
        return sum(status == self.missing_status for _, status, _ in self.responses)

    def handle_error(self, request, client_address):
        """Ignore a client that disconnects because it needs only the headers."""


class _RequestHandler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        status, headers, body = self._make_response()
        self.server.responses.append((self.path, status, len(body) * (self.command == "GET")))
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _make_response(self):
        path = self.server.root / urllib.parse.unquote(self.path.partition("?")[0]).lstrip("/")
        if status := self.server.get_error_status(self.path, self.headers):
            return status, {}, b""
        if not path.is_file():
            return self.server.missing_status, {}, b""
        size, headers = path.stat().st_size, {"ETag": f'"{path.stat().st_mtime_ns}"'}
        match = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not (match and self.server.supports_ranges):
            return 200, headers, path.read_bytes()
        start, last = int(match[1]), min(int(match[2] or size), size - 1)
        if start >= size:
            return 416, headers | {"Content-Range": f"bytes */{size}"}, b""
        with path.open("rb") as file:
            file.seek(start)
            body = file.read(last + 1 - start)
        return 206, headers | {"Content-Range": f"bytes {start}-{last}/{size}"}, body

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serve_directory(root):
    with WebServer(root) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
