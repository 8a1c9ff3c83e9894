"""Making a plan build: parsing is not building. See docs/repair.md."""

from seamline.pipeline.repair.healer import Healed, heal
from seamline.pipeline.repair.lessons import Memory

__all__ = ["Healed", "Memory", "heal"]
