"""Writes a request's file to disk as it arrives, from a raw body or a multipart form."""

from __future__ import annotations

import hashlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from anyio import to_thread
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import ClientDisconnect, Request

from seamline.errors import DiskFullError, InputError, SeamlineError, is_disk_full

_FIELD = b"file"
# Parsing, hashing and writing leave the event loop in batches of this size.
_BATCH_BYTES = 2**20
_MAX_FORM_OVERHEAD = 2**20
_HOW_TO_SEND = (
    "Send it as the body (curl --data-binary @FILE) or as the form field 'file' (curl -F file=@FILE)."
)


@dataclass(frozen=True)
class Received:
    path: Path
    size: int
    sha256: str
    name: str = ""


@dataclass(frozen=True)
class Allowance:
    """How much may arrive, and the error for more."""

    size: int
    error: SeamlineError

    def check(self, size: int) -> None:
        if size > self.size:
            raise self.error


async def receive_file(request: Request, path: Path, allowance: Allowance) -> Received:
    media_type, parameters = parse_options_header(request.headers.get("content-type", ""))
    is_form = media_type.lower() == b"multipart/form-data"
    allowance.check(_declared_size(request) - (_MAX_FORM_OVERHEAD if is_form else 0))
    name = ""
    with _Sink(path, allowance) as sink:
        if is_form:
            form = _Form(parameters.get(b"boundary", b""), sink.write)
            await _pump(request.stream(), form.feed)
            name = form.finish()
        else:
            await _pump(request.stream(), sink.write)
    if sink.size == 0:
        raise InputError(f"The file is empty. {_HOW_TO_SEND}")
    return Received(path, sink.size, sink.digest.hexdigest(), name)


async def receive_part(request: Request, path: Path, allowance: Allowance) -> Received:
    """A raw body. If the connection breaks, what came until then."""

    async def until_cut() -> AsyncIterator[bytes]:
        try:
            async for chunk in request.stream():
                yield chunk
        except ClientDisconnect:
            return

    allowance.check(_declared_size(request))
    with _Sink(path, allowance) as sink:
        await _pump(until_cut(), sink.write)
    return Received(path, sink.size, sink.digest.hexdigest())


def _declared_size(request: Request) -> int:
    """The HTTP parser lets through any number of leading zeros, and `int` does not."""
    return int(request.headers.get("content-length", "").lstrip("0") or 0)


async def _pump(chunks: AsyncIterator[bytes], consume: Callable[[bytes], None]) -> None:
    batch = bytearray()
    async for chunk in chunks:
        batch += chunk
        if len(batch) >= _BATCH_BYTES:
            await to_thread.run_sync(consume, bytes(batch))
            batch.clear()
    await to_thread.run_sync(consume, bytes(batch))


class _Sink:
    def __init__(self, path: Path, allowance: Allowance) -> None:
        self.size = 0
        self.digest = hashlib.sha256()
        self._allowance = allowance
        self._file: BinaryIO = path.open("wb")

    def __enter__(self) -> _Sink:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        try:
            self._file.close()
        except OSError as closing:
            error = error or closing
            if error is closing and not is_disk_full(closing):
                raise
        if is_disk_full(error):
            raise DiskFullError(
                "The server's disk is full. Its operator must free space in SEAMLINE_DATA_DIR."
            ) from None

    def write(self, data: bytes) -> None:
        self.size += len(data)
        self._allowance.check(self.size)
        self.digest.update(data)
        self._file.write(data)


class _Form:
    """Passes on the one part named `file`. Any other part is a mistake, since it would be ignored."""

    def __init__(self, boundary: bytes, write: Callable[[bytes], None]) -> None:
        self._write = write
        self._header_name = self._header_value = self._disposition = b""
        self._file_name: str | None = None
        self._ended = False
        self._overhead = 0
        if not boundary:
            raise InputError(f"The form's Content-Type has no boundary. {_HOW_TO_SEND}")
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": self._on_header_name,
                    "on_header_value": self._on_header_value,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_headers_finished,
                    "on_part_data": self._on_data,
                    "on_end": self._on_end,
                },
            )
        except FormParserError as error:
            raise _malformed(error) from None

    def feed(self, data: bytes) -> None:
        self._overhead += len(data)
        try:
            self._parser.write(data)
        except FormParserError as error:
            raise _malformed(error) from None
        if self._overhead > _MAX_FORM_OVERHEAD:
            raise _malformed("it holds over 1 MiB besides the file")

    def finish(self) -> str:
        """The file's name."""
        if self._file_name is None:
            raise InputError(f"The form has no field 'file'. {_HOW_TO_SEND}")
        if not self._ended:
            raise _malformed("it ends before its closing boundary")
        return self._file_name

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = self._header_value = b""

    def _on_headers_finished(self) -> None:
        _, parameters = parse_options_header(self._disposition)
        self._disposition = b""
        field = parameters.get(b"name", b"")
        if field != _FIELD:
            raise InputError(
                f"The form has an unknown field '{field.decode(errors='replace')}'. {_HOW_TO_SEND}"
            )
        if self._file_name is not None:
            raise InputError("The form holds several files. Put them into one zip archive, and send that.")
        self._file_name = parameters.get(b"filename", b"").decode(errors="replace")

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        self._overhead -= end - start
        self._write(data[start:end])

    def _on_end(self) -> None:
        self._ended = True


def _malformed(cause: object) -> InputError:
    return InputError(f"The multipart form is malformed: {str(cause).rstrip('.')}. {_HOW_TO_SEND}")
