"""`hf://OWNER/REPO[@REVISION]/PATH`, through huggingface_hub with its token, endpoint and cache."""

from __future__ import annotations

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    errors,
    get_hf_file_metadata,
    get_token,
    hf_hub_download,
    hf_hub_url,
    parse_hf_uri,
)
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
from tqdm import tqdm

from seamline.archives.members import listed, relative_name
from seamline.errors import (
    ForbiddenError,
    InvalidModelError,
    UnauthenticatedError,
    UnreachableError,
    choices,
    shortened,
)
from seamline.fetch.origin import MissingFileError, OnBytes

_FORM = "Write it like hf://OWNER/REPO/model.onnx or hf://OWNER/REPO@REVISION/model.onnx."
_SIGN_IN = "set HF_TOKEN or run `hf auth login`"
# hf_xet, which carries large files, raises the built-in ones.
_NO_ANSWER = (
    httpx.HTTPError,
    errors.FileMetadataError,
    errors.XetDownloadError,
    ConnectionError,
    TimeoutError,
    RuntimeError,
)


class Repository:
    """At one commit, so that a push between two downloads cannot pair a model with other weights."""

    def __init__(self, address: str) -> None:
        try:
            self._uri = uri = parse_hf_uri(address)
        except errors.HfUriError as error:
            raise InvalidModelError(f"{shortened(str(error))} {_FORM}") from None
        if not uri.is_repo:
            raise InvalidModelError(f"{shortened(address)} is a bucket, and no repository. {_FORM}")
        self.path = uri.path_in_repo
        if not self.path:
            raise InvalidModelError(f"{shortened(address)} names no file. {self._models() or _FORM}")
        if relative_name(self.path) != self.path.rstrip("/"):
            raise InvalidModelError(f"{listed([self.path])} is not the name of a file. {_FORM}")
        self._commit = uri.revision if re.fullmatch("[0-9a-f]{40}", uri.revision or "") else None

    def download(self, path: str, target: Path, on_bytes: OnBytes) -> None:
        uri = self._uri
        with self._translated(path):
            self._commit = self._commit or self._current_commit()
            cached = hf_hub_download(
                uri.id, path, repo_type=uri.type, revision=self._commit, tqdm_class=_progress(on_bytes)
            )
        # The cache is made of symbolic links, through which no weights are read.
        try:
            target.hardlink_to(Path(cached).resolve())
        except OSError:
            shutil.copyfile(cached, target)

    def _current_commit(self) -> str:
        """Given a branch, `hf_hub_download` would silently serve an old copy whenever the Hub fails."""
        uri = self._uri
        url = hf_hub_url(uri.id, self.path, repo_type=uri.type, revision=uri.revision)
        commit = get_hf_file_metadata(url, retry_on_errors=True).commit_hash
        if not commit:
            raise errors.FileMetadataError("its answer names no commit, so check HF_ENDPOINT and any proxy")
        return commit

    def _models(self) -> str:
        """A hint, if the repository can be listed."""
        uri = self._uri
        with contextlib.suppress(httpx.HTTPError, OSError, ValueError):
            files = HfApi().list_repo_files(uri.id, repo_type=uri.type, revision=uri.revision)
            models = [name for name in files if name.lower().endswith(".onnx")]
            return choices(self.path, models) if models else "The repository holds no .onnx file."
        return ""

    @contextlib.contextmanager
    def _translated(self, path: str) -> Iterator[None]:
        uri = self._uri
        try:
            try:
                yield
            except errors.LocalEntryNotFoundError as error:
                # It says only that the cache has no copy either.
                raise error.__cause__ or error from None
        except errors.RemoteEntryNotFoundError:
            address = f"{shortened(path)} in {uri.id}" + (f" at {uri.revision}" if uri.revision else "")
            raise MissingFileError(address, self._models() if path == self.path else "") from None
        except errors.RevisionNotFoundError:
            raise InvalidModelError(f"{uri.id} has no branch, tag or commit '{uri.revision}'.") from None
        except errors.GatedRepoError:
            step = "with the account of your token" if get_token() else f"and then {_SIGN_IN}"
            raise ForbiddenError(
                f"{uri.id} is gated. Ask for access on its page at Hugging Face, {step}."
            ) from None
        except errors.RepositoryNotFoundError:
            step = "your token must be allowed to read it" if get_token() else _SIGN_IN
            raise InvalidModelError(
                f"Hugging Face shows you no repository {uri.id}. If it is private, {step}."
            ) from None
        except errors.HfHubHTTPError as error:
            raise _refusal(uri.id, error) from None
        except errors.OfflineModeIsEnabled:
            raise UnreachableError(
                f"HF_HUB_OFFLINE is set. Unset it, or name a commit whose files are cached: {uri.id}@COMMIT."
            ) from None
        except errors.HFValidationError as error:
            raise InvalidModelError(shortened(str(error))) from None
        except errors.OIDCError as error:
            raise UnauthenticatedError(f"Hugging Face gave no token: {shortened(str(error))}") from None
        except _NO_ANSWER as error:
            cause = shortened(str(error).rstrip(".") or type(error).__name__)
            raise UnreachableError(f"Hugging Face could not be reached for {uri.id}: {cause}.") from None


def _refusal(repository: str, error: errors.HfHubHTTPError) -> Exception:
    """The library's own message is left out, as it may hold a signed URL."""
    status = error.response.status_code
    said = f": {shortened(error.server_message).rstrip('.')}" if error.server_message else ""
    detail = f"Hugging Face answered {status} for {repository}{said}."
    if status == httpx.codes.UNAUTHORIZED:
        return UnauthenticatedError(f"{detail} For a valid token, {_SIGN_IN}.")
    if status == httpx.codes.FORBIDDEN:
        return ForbiddenError(f"{detail} Check that your token may read it.")
    return InvalidModelError(detail) if status in (400, 404) else UnreachableError(detail)


def _progress(on_bytes: OnBytes) -> Any:
    """A class of progress bars that draw nothing, and report instead."""

    class Reporting(tqdm):  # type: ignore[misc]
        def __init__(self, **arguments: Any) -> None:
            super().__init__(**arguments | {"disable": True})
            # A bar's own total may later be stretched, for the look of it.
            self._size = self.total

        def update(self, n: float = 1) -> None:
            self.n += n
            if self._size:
                on_bytes(int(self.n), int(self._size))

    return Reporting
