"""Hugging Face's Hub and S3 on loopback, as far as their own libraries need them to download a file."""

import contextlib
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_of_the_tests"
ACCESS_KEY = "test"


class Origins(ThreadingHTTPServer):
    """The repositories acme/open, acme/gated and acme/private share their commits. The bucket is `models`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches, self.objects = {}, {}, {}
        self.requests, self.hub_status = [], None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def push(self, files, branch="main"):
        commit = os.urandom(20).hex()
        self.commits[commit], self.branches[branch] = files, commit
        return commit

    def variables(self, home):
        """With these and no other HF_* or AWS_*, neither library looks beyond loopback and `home`."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home / "hf"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": "secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_MAX_ATTEMPTS": "1",
            "AWS_CONFIG_FILE": str(home / "absent"),
            "AWS_SHARED_CREDENTIALS_FILE": str(home / "absent"),
            "BOTO_CONFIG": str(home / "absent"),
            "no_proxy": "127.0.0.1",
        }


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        path, signature = urlsplit(self.path).path, self.headers.get("Authorization", "")
        status, headers, body = (
            self._s3(path, signature) if "AWS4" in signature else self._hub(path, signature)
        )
        if status == 200:
            headers |= {"ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
            if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
                status, body = 206, body[int(span[1]) : int(span[2] or len(body)) + 1]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET  # noqa: N815

    def _hub(self, path, authorization):
        found = re.fullmatch(r"(?:/api/models)?/acme/(\w+)/(resolve|tree)/([^/]+)/?(.*)", path)
        if self.server.hub_status or not found:
            return self.server.hub_status or 404, {}, b""
        if authorization not in ("", f"Bearer {TOKEN}"):
            return 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, b""
        repository, route, revision, name = map(unquote, found.groups())
        if repository != "open" and not (authorization and repository in ("gated", "private")):
            return 401, {"X-Error-Code": "GatedRepo" if repository == "gated" else "RepoNotFound"}, b""
        commit = self.server.branches.get(revision, revision)
        if (files := self.server.commits.get(commit)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if route == "tree":
            listing = [{"type": "file", "path": each, "size": 1, "oid": "0"} for each in files]
            return 200, {}, json.dumps(listing).encode()
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "X-HF-Warning": "news; The Hub has news."}, files[name]

    def _s3(self, path, signature):
        bucket, _, key = unquote(path[1:]).partition("/")
        for is_refused, status, code in [
            (f"Credential={ACCESS_KEY}/" not in signature, 403, "InvalidAccessKeyId"),
            (bucket == "theirs", 403, "AccessDenied"),
            (bucket != "models", 404, "NoSuchBucket"),
            (key not in self.server.objects, 404, "NoSuchKey"),
        ]:
            if is_refused:
                return status, {}, f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode()
        return 200, {}, self.server.objects[key]

    def handle(self):
        # A reader may hang up once it has the headers.
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass
