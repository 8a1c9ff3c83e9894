"""Routes and problem responses."""
