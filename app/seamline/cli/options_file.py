"""Options files in JSON, YAML and TOML, as people save them."""

from __future__ import annotations

import codecs
import json
import re
import tomllib
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any

import yaml

from seamline.errors import InvalidOptionsError
from seamline.schema.base import Strict
from seamline.schema.options import Options

_MAX_BYTES = 16 * 2**20
_SECTIONS = {
    name for name, field in Options.model_fields.items() if isinstance(field.default, dict | tuple | Strict)
}


def beside(model: Path) -> Path | None:
    """The options file that is kept with a model: `net.seamline.yaml` for `net.onnx`."""
    found = [
        path for suffix in _PARSERS if (path := model.parent / f"{model.stem}.seamline{suffix}").exists()
    ]
    if len(found) > 1:
        raise InvalidOptionsError(
            f"Both {found[0]} and {found[1]} exist. Remove one, or choose with --options."
        )
    return found[0] if found else None


def read_options(path: Path) -> dict[str, Any]:
    """A file with another suffix is read as YAML, of which JSON is a part."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
        if len(raw) > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES // 2**20} MiB")
        data = _PARSERS.get(path.suffix.lower(), parse_yaml)(_decode(raw))
    except OSError as error:
        raise InvalidOptionsError(f"The options file {path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidOptionsError(f"The options file {path} cannot be read: {error}.") from None
    if not isinstance(data, dict | None):
        raise InvalidOptionsError(f"The options file {path} must hold keys with values, like 'precision'.")
    # A section may have all its lines commented out. Any other empty value is a mistake, and is refused.
    return {
        key: value for key, value in (data or {}).items() if key not in _SECTIONS or value not in ("", None)
    }


def parse_yaml(text: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        hint = ". Indent YAML with spaces, not tabs" if mark and text.startswith("\t", mark.index) else ""
        raise ValueError(f"{error.problem}{place}{hint}") from None
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None


def _decode(raw: bytes) -> str:
    try:
        # PowerShell's > writes UTF-16.
        utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise ValueError("it is not UTF-8 text; save the file as UTF-8")
    if not text.strip():
        raise ValueError("it is empty")
    # Text copied from a web page has no-break spaces; only between quotes can one be meant.
    text = re.sub("(\"[^\"\n]*\"|'[^'\n]*')|\xa0", lambda match: match[1] or " ", text)
    return re.sub(r"\r+\n?", "\n", text)


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        hint = ". JSON has no comments; YAML and TOML do" if text.startswith(("/", "#"), error.pos) else ""
        if text[: error.pos].rstrip().endswith(",") and text.startswith(("}", "]"), error.pos):
            hint = ". Remove the comma before it"
        raise ValueError(f"{error.msg} at line {error.lineno}, column {error.colno}{hint}") from None


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key '{key}' is given twice")
        mapping[key] = value
    return mapping


class _Loader(yaml.SafeLoader):
    """YAML 1.2's scalars. In PyYAML's 1.1, `1:8:32` is the number 4112, `010` is 8 and `1e-3` is text."""

    yaml_implicit_resolvers: dict[Any, Any] = {}

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """A key is always text: tensors are often named '0'."""
        if not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
            raise ValueError(f"the mapping at line {node.start_mark.line + 1} has a key that is not text")
        _without_repeats((key.value, None) for key, _ in node.value)
        self.flatten_mapping(node)
        return {key.value: self.construct_object(value, deep) for key, value in node.value}


for _tag, _pattern in {
    "null": "~|null|Null|NULL",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?\d[\d_]*",
    "float": r"[-+]?(\.\d+|\d+(\.\d*)?)([eE][-+]?\d+)?",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))

_PARSERS: dict[str, Callable[[str], Any]] = {
    ".json": _parse_json,
    ".yaml": parse_yaml,
    ".yml": parse_yaml,
    ".toml": tomllib.loads,
}
