"""Loading an edition of TensorRT, for building and for running."""

from __future__ import annotations

import collections
import ctypes
import functools
import importlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from seamline.backends.tensorrt.editions import EDITIONS
from seamline.errors import BackendUnavailableError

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
# TensorRT-RTX looks for a driver that it does not need.
_NO_DRIVER = re.compile(r"(?:\S+: )?(?:Error Code \d+: Cuda Runtime [( ]*)?cudaError 35:[^)]*\)*")
_SOURCE_PLACES = re.compile(r" ?\bIn \S+ at \S+\.(?:cpp|h|hpp):\d+|\[\w+\.(?:cpp|h|hpp)::[^\]]*::\d+\] ?")


def tidy(message: str) -> str:
    """A message from TensorRT on one line, without its own source places and its search for a driver."""
    return " ".join(_NO_DRIVER.sub("", _SOURCE_PLACES.sub("", message)).split())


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
        errors: collections.deque[str] = collections.deque(maxlen=_ERRORS_KEPT)
        base, threshold = self.trt.ILogger, int(self.trt.ILogger.ERROR)

        class Logger(base):  # type: ignore[misc, valid-type]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= threshold and (text := tidy(message)):
                    errors.append(text)

        self.logger: Any = Logger()
        self._errors = errors
        self._plugins: set[Path] = set()
        self.trt.init_libnvinfer_plugins(self.logger, "")

    def take_errors(self) -> str:
        """What TensorRT has logged since the last call."""
        messages = dict.fromkeys(self._errors.popleft() for _ in range(len(self._errors)))
        return " ".join(messages)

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
            raise BackendUnavailableError(f"TensorRT refused the plugin library {path}. {self.take_errors()}")


def load_library(backend: str, plugins: Sequence[Path] = ()) -> Library:
    library = _library(backend)
    library.load_plugins(plugins)
    return library


_library = functools.cache(Library)
