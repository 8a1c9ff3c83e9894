"""Uploads that arrive in parts. The parts are blobs, so any API process can take the next one."""

from __future__ import annotations

import hashlib
import shutil
from pathlib import Path
from typing import Any, get_args

import sqlalchemy as sa

from seamline.atomic import atomic_write
from seamline.errors import ConflictError, InputError, NotFoundError
from seamline.schema.api import SourceKind, Upload, UploadRequest
from seamline.store.blobs import Blobs
from seamline.store.database import Database, Now
from seamline.store.objects import translated
from seamline.store.tables import upload_parts, uploads


def upload_id(kind: str, sha256: str) -> str:
    """It follows the content, so a client that starts over finds its upload again."""
    return f"{kind}_{sha256}"


def file_of(id: str) -> tuple[SourceKind, str]:
    """The kind and the hash in an upload's id."""
    named, _, sha256 = id.partition("_")
    for kind in get_args(SourceKind):
        if kind == named:
            return kind, sha256
    raise _missing(id)


class Uploads:
    def __init__(self, database: Database, blobs: Blobs) -> None:
        self._database = database
        self._blobs = blobs

    def begin(self, project: str, request: UploadRequest) -> Upload:
        """Start an upload, or find the one that the project began for this file."""
        row_id = _row_id(project, upload_id(request.kind, request.sha256))
        insert = self._database.insert(uploads).values(
            id=row_id, project=project, received=0, created_at=Now(), updated_at=Now(), **request.model_dump()
        )
        upsert = insert.on_conflict_do_update(
            index_elements=["id"], set_={"name": insert.excluded.name, "updated_at": Now()}
        )
        with self._database.write() as connection:
            connection.execute(uploads.delete().where(uploads.c.id == row_id, uploads.c.size != request.size))
            return _read(connection.execute(upsert.returning(uploads)).one())

    def find(self, project: str, id: str) -> Upload | None:
        row = self._database.first(sa.select(uploads).where(uploads.c.id == _row_id(project, id)))
        return None if row is None else _read(row)

    def get(self, project: str, id: str) -> Upload:
        upload = self.find(project, id)
        if upload is None:
            raise _missing(id)
        return upload

    def append(self, project: str, id: str, offset: int, part: Path, sha256: str | None) -> Upload:
        """Bytes that have arrived before are dropped from `part`, so sending a part twice is harmless."""
        while True:
            upload = self.get(project, id)
            check_offset(upload, offset)
            if offset + part.stat().st_size <= upload.received:
                return upload
            if offset < upload.received:
                _drop_head(part, upload.received - offset)
                offset, sha256 = upload.received, None
            row_id, c = _row_id(project, id), uploads.c
            advance = uploads.update().where(c.id == row_id, c.received == offset)
            with self._blobs.storing(project, part, sha256) as (connection, blob):
                if connection.execute(advance.values(received=offset + blob.size, updated_at=Now())).rowcount:
                    owner = {"upload_id": row_id, "offset": offset, "project": project}
                    connection.execute(upload_parts.insert(), owner | vars(blob))

    def assemble(self, project: str, upload: Upload, into: Path) -> None:
        """Join the parts. An upload that does not match its hash is discarded."""
        if upload.received < upload.size:
            raise ConflictError(
                f"Only {upload.received:,} of {upload.size:,} bytes have arrived. Send the rest first."
            )
        c = upload_parts.c
        query = sa.select(c.sha256).where(c.upload_id == _row_id(project, upload.id)).order_by(c.offset)
        parts = self._database.scalars(query)
        if not parts:
            raise _missing(upload.id)
        digest = hashlib.sha256()
        with translated(), into.open("wb") as file:
            for part in parts:
                for chunk in self._blobs.stream(project, part):
                    digest.update(chunk)
                    file.write(chunk)
        if digest.hexdigest() != upload.sha256:
            self.discard(project, upload.id)
            raise InputError(
                f"What arrived has the SHA-256 {digest.hexdigest()}, not {upload.sha256}. "
                "Did the file change meanwhile? Upload it again."
            )

    def discard(self, project: str, id: str) -> None:
        with self._database.write() as connection:
            connection.execute(uploads.delete().where(uploads.c.id == _row_id(project, id)))


def check_offset(upload: Upload, offset: int) -> None:
    if offset > upload.received:
        raise ConflictError(f"That would leave a gap. Send the bytes from offset {upload.received} on.")


def _drop_head(path: Path, size: int) -> None:
    with translated(), path.open("rb") as source, atomic_write(path) as target:
        source.seek(size)
        shutil.copyfileobj(source, target)


def _row_id(project: str, id: str) -> str:
    return f"{project}/{id}"


def _missing(id: str) -> NotFoundError:
    return NotFoundError(f"There is no upload '{id[:80]}'. Begin or resume it with POST /v1/uploads.")


def _read(row: sa.Row[Any]) -> Upload:
    return Upload.model_validate(row._asdict() | {"id": upload_id(row.kind, row.sha256)})
