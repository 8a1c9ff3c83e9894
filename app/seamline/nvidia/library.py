"""Loading an edition of TensorRT, for building and for running."""

from __future__ import annotations

import ctypes
import functools
import importlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from seamline.errors import BackendUnavailableError
from seamline.nvidia.editions import EDITIONS
from seamline.nvidia.messages import is_harmless, tidy

# TensorRT's types under the names that manifests use.
DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "INT8": "int8",
    "INT32": "int32",
    "INT64": "int64",
    "UINT8": "uint8",
    "BOOL": "bool",
    "FP8": "float8e4m3fn",
    "INT4": "int4",
    "FP4": "float4e2m1",
    "E8M0": "float8e8m0",
}

_ERRORS_KEPT = 20
_PARSING = re.compile(r"Parsing node: (.*) \[\w+\]$", re.DOTALL)


class Logged(NamedTuple):
    text: str
    is_error: bool
    node: str
    """The last one that the parser began, or empty."""


def errors_of(logged: Iterable[Logged]) -> str:
    """The last errors, each once, for the message of a call that failed."""
    return " ".join(list(dict.fromkeys(each.text for each in logged if each.is_error))[-_ERRORS_KEPT:])


class Library:
    """TensorRT's module and its logger. TensorRT keeps the first logger that it is given for good."""

    def __init__(self, backend: str) -> None:
        self.edition = EDITIONS[backend]
        try:
            self.trt: Any = importlib.import_module(self.edition.module)
        except (ImportError, OSError) as error:
            raise BackendUnavailableError(
                f"The backend '{backend}' cannot load its library ({error}). Run `pip install {backend}`."
            ) from None
        self._logged: list[Logged] = []
        self._node = ""
        self._error, self._warning = int(self.trt.ILogger.ERROR), int(self.trt.ILogger.WARNING)
        hear = self._hear

        class Logger(self.trt.ILogger):  # type: ignore[misc, name-defined]
            def log(self, severity: Any, message: str) -> None:
                hear(int(severity), message)

        self.logger: Any = Logger()
        self._plugins: set[Path] = set()
        self.trt.init_libnvinfer_plugins(self.logger, "")

    def take_log(self) -> list[Logged]:
        """The errors and warnings since the last call, without the warnings that are known to be harmless."""
        logged, self._logged, self._node = self._logged, [], ""
        return logged

    def _hear(self, severity: int, message: str) -> None:
        if severity > self._warning:
            if parsing := _PARSING.search(message):
                self._node = parsing[1]
        elif (text := tidy(message)) and (severity <= self._error or not is_harmless(text)):
            self._logged.append(Logged(text, severity <= self._error, self._node))

    def load_plugins(self, paths: Sequence[Path]) -> None:
        for path in paths:
            if path not in self._plugins:
                self._load_plugin(path)
                self._plugins.add(path)

    def _load_plugin(self, path: Path) -> None:
        try:
            loaded = ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise BackendUnavailableError(
                f"A TensorRT plugin library cannot be loaded: {error}. Check SEAMLINE_TENSORRT_PLUGINS."
            ) from None
        # Older libraries register themselves on loading; newer ones wait to be asked.
        asked = hasattr(loaded, "getCreators") or hasattr(loaded, "getPluginCreators")
        if asked and not self.trt.get_plugin_registry().load_library(str(path)):
            reason = errors_of(self.take_log())
            raise BackendUnavailableError(f"TensorRT refused the plugin library {path}. {reason}")


def load_library(backend: str, plugins: Sequence[Path] = ()) -> Library:
    library = _library(backend)
    library.load_plugins(plugins)
    return library


_library = functools.cache(Library)
