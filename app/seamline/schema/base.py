"""What all schema models share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from seamline.errors import choices, shortened

T = TypeVar("T")

# Users' lists and maps. Only the first bad item is reported, since each error costs far more than its item.
Items = Annotated[tuple[T, ...], Field(fail_fast=True)]
ByName = Annotated[dict[str, T], Field(fail_fast=True)]


class Frozen(BaseModel):
    """Written by Seamline. Unknown keys are ignored, so that older readers open newer documents."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Strict(BaseModel):
    """Written by users. An unknown key is a mistake."""

    model_config = ConfigDict(frozen=True, defer_build=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, Mapping):
            known = cls.model_fields
            for key in data:
                if key not in known:
                    raise ValueError(f"unknown key '{shortened(str(key))}'. {choices(str(key), known)}")
        return data


def absent(description: str | None = None) -> Any:
    """A field that is left out of the JSON, rather than null, when it has no value."""
    return Field(default=None, exclude_if=lambda value: value is None, description=description)


def in_words(rule: str) -> WrapValidator:
    """Follows a `pattern`, so that a text that misses it is told the rule and not the regular expression."""

    def check(text: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(text)
        except ValidationError:
            raise ValueError(rule) from None

    return WrapValidator(check)


def explain(error: ValidationError) -> str:
    """A validation error as plain sentences, each led by the path of its field."""
    return explain_each(error.errors(include_url=False))


def explain_each(found: Sequence[Mapping[str, Any]]) -> str:
    problems = []
    for problem in found[:10]:
        path = ".".join(shortened(str(part)) for part in problem["loc"] if part != "[key]")
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")
        problems.append(f"{path}: {message}." if path else f"{message[:1].upper()}{message[1:]}.")
    return " ".join(problems)
