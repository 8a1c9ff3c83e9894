"""A webhook receiver on loopback."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "whsec_" + "c2VhbWxpbmUgdGVzdHMgb25seSwgbm8gc2VjcmV0IQ=="


@contextlib.contextmanager
def receiver(*statuses):
    """Answers with the statuses in turn, then with the last. Yields its URL and the requests so far."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            status = statuses[min(len(requests), len(statuses) - 1)]
            requests.append((self.path, dict(self.headers), body))
            self.send_response(status)
            self.send_header("location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/hook", requests
        finally:
            server.shutdown()
