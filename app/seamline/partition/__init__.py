"""Selector, search and plan. Knows no backend."""
