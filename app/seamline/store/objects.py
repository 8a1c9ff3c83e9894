"""Bytes by location, in a folder or on S3."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import obstore
from obstore.exceptions import BaseError
from obstore.store import LocalStore, S3Store

from seamline.errors import DamagedFileError, DiskFullError, InputError, MisconfiguredError, UnavailableError
from seamline.store.settings import ServiceSettings

_CHUNK_BYTES = 2**20
_PART_BYTES = 8 * 2**20
_MAX_PARTS = 9000
_FULL = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "XMinioStorageFull")
_WRONG_REGION = "has the bucket in another region. Check SEAMLINE_S3_REGION."
# By words in the error, which itself is only logged: it names the endpoint and the key.
_REFUSALS = {
    "InvalidAccessKeyId": "does not know the access key. Check SEAMLINE_S3_ACCESS_KEY_ID.",
    "SignatureDoesNotMatch": "refuses the secret key. Check SEAMLINE_S3_SECRET_ACCESS_KEY.",
    "AccessDenied": "denies access. The key or role must read, write, list and delete in SEAMLINE_BLOB_URL.",
    "NoSuchBucket": "has no such bucket. Make it, or check SEAMLINE_BLOB_URL.",
    "AuthorizationHeaderMalformed": _WRONG_REGION,
    "IllegalLocationConstraint": _WRONG_REGION,
    "incorrectly configured region": _WRONG_REGION,
}


class Objects:
    """An object is whole or absent, also when its writer is killed."""

    def __init__(self, settings: ServiceSettings) -> None:
        url = settings.blob_url or str(settings.data_dir / "blobs")
        self.folder: Path | None = None
        self._store: LocalStore | S3Store
        if url.startswith("s3://"):
            self._store = _s3(url, settings)
        elif "://" in url.removeprefix("file://"):
            raise InputError("SEAMLINE_BLOB_URL must be s3://bucket/prefix or the path of a folder.")
        else:
            self.folder = Path(url.removeprefix("file://")).absolute()
            try:
                self._store = LocalStore(self.folder, mkdir=True)
            except (BaseError, OSError) as error:
                raise InputError(f"SEAMLINE_BLOB_URL: '{self.folder}' cannot hold blobs: {error}") from None

    def put(self, location: str, source: Path, *, final: bool = False) -> None:
        if final and self.folder is not None:
            # The link fails across file systems, and then the file is copied.
            with contextlib.suppress(OSError):
                (self.folder / location).parent.mkdir(parents=True, exist_ok=True)
                (self.folder / location).hardlink_to(source)
                return
        part_bytes = max(_PART_BYTES, source.stat().st_size // _MAX_PARTS)
        with translated():
            obstore.put(self._store, location, source, chunk_size=part_bytes, max_concurrency=3)

    def stream(self, location: str, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """Fails here, not at the first chunk, if the store does not answer."""
        if start == end:
            return iter(())
        return self._chunks(self._open(location, start, end), location, start, end)

    def _open(self, location: str, start: int, end: int | None) -> obstore.GetResult:
        span: Any = (start, end) if end is not None else {"offset": start} if start else None
        with translated():
            try:
                return obstore.get(self._store, location, options={"range": span} if span else {})
            except FileNotFoundError:
                # A missing bucket gives the same error, and says nothing about the file.
                self.check()
                if self.folder and not (self.folder / location.partition("/")[0]).is_dir():
                    raise MisconfiguredError(
                        "The blob folder holds no file at all. Mount it, or check SEAMLINE_BLOB_URL."
                    ) from None
                raise DamagedFileError(
                    "A stored file is missing. Check that every process has the same SEAMLINE_BLOB_URL. "
                    "If it is a model or dataset, upload it again."
                ) from None

    def _chunks(
        self, result: obstore.GetResult, location: str, start: int, end: int | None
    ) -> Iterator[bytes]:
        """Resumes as long as bytes arrive. obstore does so only within `retry_timeout` of the request."""
        while True:
            opened_at = start
            try:
                with translated():
                    for chunk in map(bytes, result.stream(min_chunk_size=_CHUNK_BYTES)):
                        start += len(chunk)
                        yield chunk
                return
            except UnavailableError:
                if start == opened_at:
                    raise
            result = self._open(location, start, end)

    def get(self, location: str, into: Path, *, final: bool = False) -> None:
        if final and self.folder is not None:
            with contextlib.suppress(OSError):
                into.hardlink_to(self.folder / location)
                return
        with translated():
            # Writing to a file that `put` linked would change the stored object.
            if into.exists() and into.stat().st_nlink > 1:
                into.unlink()
            if self.folder is not None and (self.folder / location).is_file():
                # The kernel copies several times faster than a stream through Python.
                shutil.copyfile(self.folder / location, into)
                return
            with into.open("wb") as file:
                file.writelines(self.stream(location))

    def delete(self, location: str) -> None:
        with translated(), contextlib.suppress(FileNotFoundError):
            obstore.delete(self._store, location)

    def older_than(self, seconds_since_1970: float, prefix: str) -> Iterator[list[str]]:
        """Locations, in batches."""
        with translated():
            for batch in obstore.list(self._store, prefix, chunk_size=500):
                yield [o["path"] for o in batch if o["last_modified"].timestamp() < seconds_since_1970]

    def check(self) -> None:
        with translated():
            obstore.list_with_delimiter(self._store, "readiness")


def _s3(url: str, settings: ServiceSettings) -> S3Store:
    secret = settings.s3_secret_access_key
    given = {
        "endpoint": settings.s3_endpoint,
        "region": settings.s3_region,
        "access_key_id": settings.s3_access_key_id,
        "secret_access_key": secret and secret.get_secret_value(),
    }
    config: Any = {name: value for name, value in given.items() if value}
    return S3Store.from_url(
        url,
        config=config,
        client_options={
            "allow_http": (settings.s3_endpoint or "").startswith("http://"),
            # The default of 30 s covers a whole download, however large.
            "timeout": timedelta(hours=6),
            "read_timeout": timedelta(seconds=60),
        },
        # Callers that can wait out an outage do so themselves; a request should hear of it soon.
        retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=10)},
    )


@contextlib.contextmanager
def translated() -> Iterator[None]:
    """Turn the errors of storage, local or remote, into ours."""
    try:
        yield
    except (BaseError, OSError) as error:
        if any(words in str(error) for words in _FULL):
            raise DiskFullError("The disk is full. Free some space and submit again.") from error
        for words, refusal in _REFUSALS.items():
            if words in str(error):
                raise MisconfiguredError(f"The blob store {refusal}") from error
        raise UnavailableError("The blob store does not answer. Try again shortly.") from error
