"""The `s3` fixture: a fresh bucket on a moto server on loopback."""

import logging
import os
import socket
import threading
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import pytest

SECRET_KEY = "dummy/Secret+Key"


@dataclass
class FaultInjectionMiddleware:
    """WSGI middleware that records requests, and truncates the responses in `pending_faults`."""

    app: object
    requests: list = field(default_factory=list)
    pending_faults: list = field(default_factory=list)

    def __call__(self, environ, start_response):
        request = f"{environ['REQUEST_METHOD']} {environ['RAW_URI']}"
        self.requests.append(request)
        for method, path_substring in self.pending_faults:
            if request.startswith(method) and path_substring in request:
                self.pending_faults.remove((method, path_substring))
                return self._truncate_response(
                    self.app(environ, start_response), environ["werkzeug.socket"]
                )
        return self.app(environ, start_response)

    @staticmethod
    def _truncate_response(response, connection):
        if body := b"".join(response):
            yield body[: len(body) // 2]
        connection.shutdown(socket.SHUT_RDWR)


@dataclass
class Bucket:
    name: str
    endpoint: str
    client: object
    """A boto3 client, as an oracle that is independent of s3fs."""
    middleware: FaultInjectionMiddleware

    @property
    def url(self):
        return f"s3://{self.name}"

    def list_keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.name, Prefix=prefix
        )
        return [item["Key"] for page in pages for item in page.get("Contents", ())]

    def get_object(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def put_object(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)
        return f"{self.url}/{key}"

    def upload_path(self, path, key=None):
        """Copy a file or a directory to the bucket, and return its URL."""
        path = Path(path)
        key = key or path.name
        if path.is_file():
            return self.put_object(key, path.read_bytes())
        for file in filter(Path.is_file, path.rglob("*")):
            self.put_object(f"{key}/{file.relative_to(path).as_posix()}", file.read_bytes())
        return f"{self.url}/{key}"

    def download_path(self, key, directory):
        """Copy an object, or all objects below a prefix, into `directory`, and return its path."""
        for name in self.list_keys(key):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(self.get_object(name))
        return directory / key

    def create_signed_url(self, key):
        return self.client.generate_presigned_url("get_object", {"Bucket": self.name, "Key": key})

    def drop_connection(self, method, path_substring="", times=1):
        """Disconnect mid-response in the next `times` requests that match the arguments."""
        self.middleware.pending_faults += [(method, path_substring)] * times


@pytest.fixture(scope="session", autouse=True)
def s3_socket():
    """Point every S3 client at loopback before any test runs or any worker process starts."""
    with socket.socket() as listener, pytest.MonkeyPatch.context() as patch:
        listener.bind(("127.0.0.1", 0))
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
            patch.delenv(name)
        environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{listener.getsockname()[1]}",
            "AWS_ACCESS_KEY_ID": "dummy-key-id",
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": f"127.0.0.1,{os.environ.get('no_proxy', '')}".rstrip(","),
        }
        for name, value in environment.items():
            patch.setenv(name, value)
        yield listener


@pytest.fixture(scope="session")
def s3_server(s3_socket):
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    middleware = FaultInjectionMiddleware(create_backend_app("s3"))
    s3_socket.listen(128)
    server = make_server("127.0.0.1", 0, middleware, threaded=True, fd=s3_socket.fileno())
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield middleware
    server.shutdown()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """Return an empty `Bucket` whose listings have five keys per page."""
    import boto3

    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "5")
    client, name = boto3.client("s3"), f"bucket-{uuid.uuid4().hex[:12]}"
    client.create_bucket(Bucket=name)
    s3_server.requests.clear()
    s3_server.pending_faults.clear()
    return Bucket(name, os.environ["AWS_ENDPOINT_URL"], client, s3_server)
