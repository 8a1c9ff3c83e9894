"""A TCP relay on loopback that a test can cut, so that one process loses a server and no other does."""

import contextlib
import socket
import threading


class Relay:
    def __init__(self, port):
        self._port = port
        self._server = socket.create_server(("127.0.0.1", 0))
        self._connections = []
        self._is_cut = False
        self.refused = 0

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._connections.append(self._server)
        self.cut()

    def redirect(self, url):
        return url.replace(f"127.0.0.1:{self._port}", f"127.0.0.1:{self._server.getsockname()[1]}")

    def cut(self):
        self._is_cut = True
        while self._connections:
            with contextlib.suppress(OSError), self._connections.pop() as connection:
                connection.shutdown(socket.SHUT_RDWR)

    def mend(self):
        self._is_cut = False

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._server.accept()
                if self._is_cut:
                    self.refused += 1
                    near.close()
                    continue
                far = socket.create_connection(("127.0.0.1", self._port))
                self._connections += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=_pump, args=ends, daemon=True).start()


def _pump(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(2**16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
