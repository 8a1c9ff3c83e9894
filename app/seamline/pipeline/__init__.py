"""The stages in order. Knows no HTTP, queue or database."""
