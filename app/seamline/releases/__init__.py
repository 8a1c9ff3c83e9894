"""Numbered versions of a name, made from jobs, and the aliases that point to them."""
