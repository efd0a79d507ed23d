"""A SeaweedFS S3 server on loopback, and a proxy that adds the access policy and the outages of Amazon S3."""

import http.client
import json
import socket
import threading
import time
from contextlib import closing, contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import psutil

from tests.integration.processes import find_free_ports, wait_until

HOST = "127.0.0.1"
ACCESS_KEY = "test-access-key"
SECRET_KEY = "test-secret-key"


@contextmanager
def run_s3_server(directory):
    """Run `weed` with its data in `directory`, and yield its process and its S3 port."""
    identity = {
        "name": "test",
        "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}],
        "actions": ["Admin"],
    }
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    port_names = [f"{name}.port{suffix}" for name in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")]
    ports = dict(zip(port_names, find_free_ports(len(port_names)), strict=True))
    options = {
        "dir": ".",
        "ip": HOST,
        "ip.bind": HOST,
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 32,
        "volume.minFreeSpace": "10MiB",
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
        **ports,
    }
    command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
    log_path = directory / "server.log"
    with log_path.open("w") as log, psutil.Popen(command, cwd=directory, stdout=log, stderr=log) as process:
        try:
            assert wait_until(lambda: _is_listening(ports["s3.port"]), timeout_seconds=120), log_path.read_text()
            yield process, ports["s3.port"]
        finally:
            process.kill()


def _is_listening(port):
    with socket.socket() as client_socket:
        return client_socket.connect_ex((HOST, port)) == 0


class S3Proxy(ThreadingHTTPServer):
    """Forwards requests unchanged, so that their signatures stay valid.

    Attributes:
        allowed_prefix: If set, emulates a policy that allows only the keys below this `bucket/prefix/`.
        outage_seconds: If set, the next upload of a Parquet file starts a period of 503 responses of this length.
    """

    def __init__(self, server_port):
        super().__init__((HOST, 0), _ProxyHandler)
        self.upstream_port = server_port
        self.allowed_prefix = None
        self.outage_seconds = None
        self.outage_end_time = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _ProxyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _forward_request(self):
        proxy = self.server
        body = self._read_body()
        if proxy.outage_seconds and self.command != "GET" and ".parquet" in self.path:
            proxy.outage_end_time = time.monotonic() + proxy.outage_seconds
            proxy.outage_seconds = None
        if time.monotonic() < proxy.outage_end_time:
            return self._send_s3_error(HTTPStatus.SERVICE_UNAVAILABLE, "SlowDown")
        url = urlsplit(self.path)
        listed_prefix = parse_qs(url.query).get("prefix", [""])[0]
        if proxy.allowed_prefix and not f"{url.path.strip('/')}/{listed_prefix}".startswith(proxy.allowed_prefix):
            return self._send_s3_error(HTTPStatus.FORBIDDEN, "AccessDenied")
        with closing(http.client.HTTPConnection(HOST, proxy.upstream_port)) as connection:
            headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            connection.request(self.command, self.path, body, headers)
            response = connection.getresponse()
            content = response.read()
        # Without the permission to list the whole bucket, S3 does not disclose that a key is missing.
        if proxy.allowed_prefix and response.status == HTTPStatus.NOT_FOUND:
            return self._send_s3_error(HTTPStatus.FORBIDDEN, "AccessDenied")
        return self._send_response(response.status, dict(response.getheaders()), content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _forward_request

    def _read_body(self):
        """Return the body with its chunk framing, if it has any."""
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while True:
            size_line = self.rfile.readline()
            chunk_size = int(size_line, 16)
            body += size_line + self.rfile.read(chunk_size + len(b"\r\n"))
            if not chunk_size:
                return body

    def _send_s3_error(self, status, code):
        content = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        self._send_response(status, {}, b"" if self.command == "HEAD" else content)

    def _send_response(self, status, headers, content):
        self.send_response_only(status)
        headers.pop("Transfer-Encoding", None)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)
