"""A reverse proxy on loopback that serves the service under a path, and can fail as real ones do."""

import contextlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

PREFIX = "/tools/seamline"
_PER_HOP = {"connection", "transfer-encoding", "host"}


class Proxy(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.upstream = upstream
        self.url = f"http://127.0.0.1:{self.server_port}{PREFIX}/"
        self.is_down = False
        self.answer_to_lose = None
        """The end of a path. The next change there is carried out, and answered with 504."""


class _Forwarder(BaseHTTPRequestHandler):
    def forward(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if proxy.is_down or not self.path.startswith(f"{PREFIX}/"):
            self.send_error(502 if proxy.is_down else 404)
            return
        headers = {name: value for name, value in self.headers.items() if name.lower() not in _PER_HOP}
        with (
            contextlib.suppress(httpx.TransportError, ConnectionError),
            proxy.upstream.stream(
                self.command, self.path.removeprefix(PREFIX), headers=headers, content=body
            ) as answer,
        ):
            if self.command != "GET" and proxy.answer_to_lose and self.path.endswith(proxy.answer_to_lose):
                proxy.answer_to_lose = None
                self.send_error(504)
                return
            self.send_response_only(answer.status_code)
            for name, value in answer.headers.items():
                if name not in _PER_HOP:
                    self.send_header(name, value)
            self.end_headers()
            for chunk in answer.iter_raw():
                self.wfile.write(chunk)

    do_GET = do_POST = do_PUT = do_DELETE = forward  # noqa: N815

    def log_message(self, *_):
        pass
