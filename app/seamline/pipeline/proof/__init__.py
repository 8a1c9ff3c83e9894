"""Executing and timing a job's engines, where this machine's GPU can load them. See docs/gpu.md."""

from seamline.pipeline.proof.forge import open_forge
from seamline.pipeline.proof.stage import Measured, prove

__all__ = ["Measured", "open_forge", "prove"]
