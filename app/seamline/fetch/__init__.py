"""Models at `hf://` and `s3://` addresses. A caller fetches them with its credentials, never a server."""

from seamline.fetch.model import fetch_model, is_address

__all__ = ["fetch_model", "is_address"]
