"""Calling a function in a child process, within limits on time and memory."""

from seamline.isolation.background import in_background
from seamline.isolation.child import Child
from seamline.isolation.main import ask_parent

__all__ = ["Child", "ask_parent", "in_background"]
