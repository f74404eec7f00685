"""An S3 server on loopback, behind a relay that records requests and can fail them."""

import http.client
import os
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

KEY, SECRET = "dummy-key-id", "dummy-secret-key"


@contextmanager
def moto_port():
    pytest.importorskip("obstore")
    pytest.importorskip("moto.server")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | keys, **quiet) as server:
        try:
            while True:
                assert server.poll() is None
                with (
                    suppress(ConnectionRefusedError),
                    socket.create_connection(("127.0.0.1", port)),
                ):
                    break
                time.sleep(0.05)
            yield port
        finally:
            server.kill()


class _Forwarder(BaseHTTPRequestHandler):
    def forward(self):
        s3 = self.server.s3
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        s3.requests.append((self.command, self.path, self.headers.get("Range")))
        if status := s3.intercept(self.command, self.path):
            self.send_error(status)
            return
        reply, data = s3.send(self.command, self.path, body, dict(self.headers))
        with suppress(ConnectionError):
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *args):
        pass


class _Listener(ThreadingHTTPServer):
    request_queue_size = 128


class S3:
    """One test's bucket. `intercept(method, path)` may wait, or return a status to fail with."""

    def __init__(self, port):
        self._port = port
        self.requests = []
        self.intercept = lambda method, path: None
        self._listener = _Listener(("127.0.0.1", 0), _Forwarder)
        self._listener.s3 = self
        threading.Thread(target=self._listener.serve_forever, args=(0.01,), daemon=True).start()
        self.bucket = uuid.uuid4().hex
        self.send("PUT", f"/{self.bucket}")
        self.url = f"s3://{self.bucket}/data/array"
        self.endpoint = f"http://127.0.0.1:{self._listener.server_port}"
        self.options = {
            "endpoint": self.endpoint,
            "access_key_id": KEY,
            "secret_access_key": SECRET,
        }
        self.impatient = self.options | {
            "retry_config": {"max_retries": 0},
            "client_options": {"timeout": timedelta(seconds=60)},
        }

    def send(self, method, path, body=b"", headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=120)
        try:
            connection.request(method, path, body, headers or {})
            reply = connection.getresponse()
            return reply, reply.read()
        finally:
            connection.close()

    def objects(self, prefix="data/array"):
        """The objects under `prefix`, through a client that goes past the relay."""
        from obstore.store import S3Store

        config = self.options | {"endpoint": f"http://127.0.0.1:{self._port}"}
        return S3Store(self.bucket, prefix=prefix, client_options={"allow_http": True}, **config)

    def contents(self, prefix="data/array"):
        objects = self.objects(prefix)
        names = sorted(meta["path"] for meta in objects.list().collect())
        return {name: bytes(objects.get(name).bytes()) for name in names}

    def stop(self):
        self._listener.shutdown()
        self._listener.server_close()


@contextmanager
def s3_bucket(port, monkeypatch):
    """Yield a new bucket, which the AWS_* variables, and only they, point to."""
    s3 = S3(port)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    try:
        yield s3
    finally:
        s3.stop()


@pytest.fixture(scope="module")
def s3_port():
    with moto_port() as port:
        yield port


@pytest.fixture
def s3(s3_port, monkeypatch):
    with s3_bucket(s3_port, monkeypatch) as bucket:
        yield bucket
