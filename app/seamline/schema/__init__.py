"""Options, manifest and report as frozen pydantic models."""
