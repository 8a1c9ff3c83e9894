"""Selector, search, plan and extraction. Knows no backend."""
