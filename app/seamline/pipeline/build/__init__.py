"""Engines, their keys, and the processes that build them."""
