"""Durable workflows, the worker and its heartbeats."""
