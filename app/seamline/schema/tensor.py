"""Tensors as reports and manifests describe them."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from seamline.schema.base import Frozen, absent

Source = Literal["declared", "derived", "observed"]


class Bounds(Frozen):
    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]


class Profile(Bounds):
    """The shapes that an engine accepts for one input."""

    source: Source
    values: Bounds | None = absent("For a tensor that sets a shape: its contents, flattened.")


class Tensor(Frozen):
    name: str
    dtype: str = Field(description="Like 'float32', 'bool', 'string', 'sequence<int64>' or 'unknown'.")
    shape: tuple[int | str | None, ...] | None = Field(description="Null when even the rank is unknown.")


class PartitionInput(Tensor):
    profile: Profile | None = Field(None, description="Null where no bound is needed or known.")
    profiles: tuple[Profile, ...] | None = absent("With several profiles: all of them.")
    is_shape_tensor: bool = Field(False, description="The engine reads its values to compute shapes.")

    @property
    def all_profiles(self) -> tuple[Profile, ...]:
        return self.profiles or ((self.profile,) if self.profile else ())
