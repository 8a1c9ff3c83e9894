"""Models and datasets."""

from __future__ import annotations

from typing import Annotated

from fastapi import Query, Request

from seamline.api.intake import take_body
from seamline.api.openapi import FILE_BODY
from seamline.api.routing import Cursor, Limit, make_router, needs
from seamline.api.service import TheCall
from seamline.schema.job import Dataset, Model, Page

models = make_router("/v1/models", "models")
datasets = make_router("/v1/datasets", "datasets")

Name = Annotated[str, Query(max_length=1000, description="The file's name. Default: the form's.")]


@models.post("", status_code=201, response_model=Model, openapi_extra=needs("submit") | FILE_BODY)
async def upload_model(call: TheCall, request: Request, name: Name = "") -> Model | Dataset:
    """Store an ONNX file, or an archive of one with its external data. The id is the file's SHA-256."""
    return await take_body(call, "model", request, name)


@models.get("", openapi_extra=needs("read"))
def list_models(call: TheCall, limit: Limit = 50, cursor: Cursor = None) -> Page[Model]:
    """Newest first."""
    return call.store.models.list(call.project, limit=limit, cursor=cursor)


@models.get("/{model_id}", openapi_extra=needs("read"))
def get_model(call: TheCall, model_id: str) -> Model:
    """Its inputs, outputs and opsets."""
    return call.store.models.get(call.project, model_id)


@models.delete("/{model_id}", status_code=204, openapi_extra=needs("admin"))
def delete_model(call: TheCall, model_id: str) -> None:
    """Refused while a job needs it or a release keeps it. Ended jobs keep their artifacts."""
    with call.store.deleting(call.project):
        call.store.models.delete(call.project, model_id)
    call.audit("model.delete", model_id)


@datasets.post("", status_code=201, response_model=Dataset, openapi_extra=needs("submit") | FILE_BODY)
async def upload_dataset(call: TheCall, request: Request, name: Name = "") -> Model | Dataset:
    """Store an .npz, Polygraphy's JSON, or an archive of samples. The id is the file's SHA-256."""
    return await take_body(call, "dataset", request, name)


@datasets.get("", openapi_extra=needs("read"))
def list_datasets(call: TheCall, limit: Limit = 50, cursor: Cursor = None) -> Page[Dataset]:
    """Newest first."""
    return call.store.datasets.list(call.project, limit=limit, cursor=cursor)


@datasets.get("/{dataset_id}", openapi_extra=needs("read"))
def get_dataset(call: TheCall, dataset_id: str) -> Dataset:
    """The types and shapes of its samples."""
    return call.store.datasets.get(call.project, dataset_id)


@datasets.delete("/{dataset_id}", status_code=204, openapi_extra=needs("admin"))
def delete_dataset(call: TheCall, dataset_id: str) -> None:
    """Refused while a job needs it or a release keeps it."""
    with call.store.deleting(call.project):
        call.store.datasets.delete(call.project, dataset_id)
    call.audit("dataset.delete", dataset_id)
