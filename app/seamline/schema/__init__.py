"""Options, settings, manifest, report and the API's documents, as frozen pydantic models."""
