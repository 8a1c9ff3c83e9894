"""`s3://BUCKET/KEY`, through boto3 with its credential chain, region and endpoint."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import boto3
from boto3.exceptions import RetriesExceededError
from botocore import exceptions

from seamline.errors import (
    ForbiddenError,
    InputError,
    InvalidModelError,
    UnauthenticatedError,
    UnreachableError,
    shortened,
)
from seamline.fetch.origin import MissingFileError, OnBytes

_BAD_CREDENTIALS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")


class Bucket:
    def __init__(self, address: str) -> None:
        # As in the AWS CLI, the key is taken as it is written: ?, # and % mean nothing.
        self._name, _, self.path = address.removeprefix("s3://").partition("/")
        if not self._name or not self.path.rpartition("/")[2]:
            raise InvalidModelError(
                f"{shortened(address)} names no file. Write it like s3://BUCKET/folder/model.onnx."
            )
        with self._translated(self.path):
            try:
                self._client = boto3.Session().client("s3")
            except ValueError as error:
                raise InputError(f"An AWS setting is wrong: {shortened(str(error))}") from None

    def download(self, path: str, target: Path, on_bytes: OnBytes) -> None:
        lock, done = threading.Lock(), 0

        def add(count: int) -> None:
            nonlocal done
            with lock:
                done += count
                on_bytes(done, size)

        with self._translated(path):
            # `download_file` begins with a HEAD, whose refusal has no body to say why.
            answer = self._client.get_object(Bucket=self._name, Key=path)
            answer["Body"].close()
            size = answer["ContentLength"]
            self._client.download_file(self._name, path, str(target), Callback=add)

    @contextlib.contextmanager
    def _translated(self, path: str) -> Iterator[None]:
        address = shortened(f"s3://{self._name}/{path}")
        try:
            yield
        except exceptions.ClientError as error:
            raise _refusal(address, error) from None
        except exceptions.NoCredentialsError:
            raise UnauthenticatedError(
                f"No AWS credentials were found for {address}. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or give this machine or CI job a role."
            ) from None
        except (
            exceptions.PartialCredentialsError,
            exceptions.CredentialRetrievalError,
            exceptions.TokenRetrievalError,
            exceptions.SSOError,
        ) as error:
            raise UnauthenticatedError(f"The AWS credentials for {address} are not usable: {error}") from None
        except (exceptions.ConnectionError, exceptions.HTTPClientError, RetriesExceededError) as error:
            raise UnreachableError(f"S3 could not be reached for {address}: {error}") from None
        except exceptions.BotoCoreError as error:
            raise InputError(f"{address} cannot be fetched: {' '.join(str(error).split())}") from None


def _refusal(address: str, error: exceptions.ClientError) -> Exception:
    code = error.response.get("Error", {}).get("Code", "")
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    detail = f"{address} cannot be fetched. {str(error).rstrip('.')}."
    # Any other operation is the credential chain's own, like assuming a role.
    if code in _BAD_CREDENTIALS or error.operation_name not in ("GetObject", "HeadObject"):
        return UnauthenticatedError(f"{detail} Check or renew your AWS credentials.")
    if status == 404:
        return MissingFileError(address, "There is no such bucket." if code == "NoSuchBucket" else "")
    if code in ("AccessDenied", "403"):
        return ForbiddenError(
            f"{detail} It needs s3:GetObject. Without s3:ListBucket, a missing file is answered so too."
        )
    return UnreachableError(detail) if status >= 500 else InputError(detail)
