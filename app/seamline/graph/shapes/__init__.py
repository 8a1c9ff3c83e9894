"""Symbolic shapes: what each dimension is, as an expression over a few named unknowns."""
