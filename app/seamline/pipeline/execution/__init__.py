"""Executing and timing engines on a GPU, which may be another machine's."""
