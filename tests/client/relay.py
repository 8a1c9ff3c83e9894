"""A TCP relay on loopback that stands for an unreliable network."""

import contextlib
import select
import socket
import socketserver
import threading
from urllib.parse import urlsplit


class Last(bytes):
    pass


class Relay(socketserver.ThreadingTCPServer):
    """`up` and `down` see each chunk. They return what to pass on, as `Last` to cut the connection then."""

    daemon_threads = True

    def __init__(self, target, up=bytes, down=bytes):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.target = ("127.0.0.1", urlsplit(target).port)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.filters = {"up": up, "down": down}
        self.seen = {"up": bytearray(), "down": bytearray()}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError), socket.create_connection(self.server.target) as far:
            routes = {self.request: ("up", far), far: ("down", self.request)}
            while True:
                for source in select.select(list(routes), [], [])[0]:
                    direction, sink = routes[source]
                    chunk = source.recv(2**16)
                    chunk = self.server.filters[direction](chunk) if chunk else Last()
                    self.server.seen[direction] += chunk
                    sink.sendall(chunk)
                    if isinstance(chunk, Last):
                        return


class CutOnce:
    """Cuts right after the bytes `at`, or after `after` bytes."""

    def __init__(self, *, at=None, after=float("inf")):
        self.at, self.left, self.done = at, after, False

    def __call__(self, chunk):
        if self.at and self.at in chunk:
            self.left = chunk.index(self.at) + len(self.at)
        if not self.done and self.left <= len(chunk):
            self.done = True
            return Last(chunk[: self.left])
        self.left -= len(chunk)
        return chunk
