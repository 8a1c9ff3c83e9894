"""Rendering, reading and comparing reports."""
