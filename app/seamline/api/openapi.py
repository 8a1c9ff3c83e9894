"""The parts of the OpenAPI document that FastAPI cannot derive from the routes' signatures."""

from __future__ import annotations

from typing import Any

from seamline.api.bodies import MAX_LIST_ITEMS, MAX_MAP_KEYS
from seamline.api.problems import MEDIA_TYPE
from seamline.schema.api import Problem

Responses = dict[int | str, dict[str, Any]]

_BYTES = {"type": "string", "format": "binary"}
_RAW = {"application/octet-stream": {"schema": _BYTES}}
_FORM = {
    "type": "object",
    "properties": {"file": _BYTES},
    "required": ["file"],
    "additionalProperties": False,
}
_EVENT = {
    "type": "object",
    "properties": {
        "id": {"type": "string"},
        "data": {
            "type": "string",
            "contentMediaType": "application/json",
            "contentSchema": {"$ref": "#/components/schemas/Event"},
        },
    },
}

RAW_BODY = {"requestBody": {"required": True, "content": _RAW}}
FILE_BODY = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}, **_RAW}}}
UNCHANGED: Responses = {304: {"description": "If-None-Match named the ETag."}}
DOWNLOAD: Responses = {
    200: {"description": "The whole file.", "content": {**_RAW, "*/*": {}}},
    206: {"description": "The range that was asked for.", "content": {**_RAW, "*/*": {}}},
    **UNCHANGED,
}
EVENT_STREAM: Responses = {
    200: {"description": "The events.", "content": {"text/event-stream": {"schema": _EVENT}}},
    204: {"description": "The job has ended, and you have its last event."},
}


def complete(document: dict[str, Any]) -> None:
    """Name the way to authenticate, state the limits on bodies, and make every error a problem document."""
    components = document["components"]
    components["securitySchemes"] = {
        "bearer": {"type": "http", "scheme": "bearer", "description": "An API key or an OIDC token."}
    }
    schemas = components["schemas"]
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    schemas["Problem"] = Problem.model_json_schema()
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    for operations in document["paths"].values():
        for operation in operations.values():
            _state_limits(
                operation.get("requestBody", {}).get("content", {}).get("application/json"), schemas
            )
            responses = operation["responses"]
            responses.pop("422", None)
            responses["4XX"] = {"description": "The request must change.", "content": content}
            responses["5XX"] = {"description": "The service could not answer.", "content": content}


def _state_limits(schema: Any, schemas: dict[str, Any]) -> None:
    if isinstance(schema, list):
        for part in schema:
            _state_limits(part, schemas)
    elif isinstance(schema, dict):
        if schema.get("type") == "array":
            schema.setdefault("maxItems", MAX_LIST_ITEMS)
        elif schema.get("type") == "object" and "properties" not in schema:
            schema.setdefault("maxProperties", MAX_MAP_KEYS)
        named = schemas[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else None
        _state_limits([*schema.values(), named], schemas)
