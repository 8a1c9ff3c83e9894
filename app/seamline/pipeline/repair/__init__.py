"""Making a plan build: parsing is not building. See docs/repair.md."""

from seamline.pipeline.repair.healer import Healed, heal

__all__ = ["Healed", "heal"]
