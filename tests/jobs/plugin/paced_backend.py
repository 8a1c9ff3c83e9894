"""A backend whose builds a test can watch and hold up. Each node is a partition."""

import os
import secrets
import time
from pathlib import Path

import onnx

from seamline.backends.protocol import Backend
from seamline.schema.base import Strict


class PacedOptions(Strict):
    folder: str
    hold: tuple[str, ...] = ()
    crash: bool = False


class Paced(Backend):
    """A build leaves a file in `folder`. That of an operator in `hold` then waits for a file named 'go'."""

    name = "paced"
    options_model = PacedOptions
    makes_engines = True

    def before_partitioning(self):
        if self.options.crash:
            os.abort()

    def join(self, producer, consumer):
        return False

    def compile(self, request):
        folder, operator = Path(self.options.folder), onnx.load(request.onnx).graph.node[0].op_type
        target = "+".join(request.targets)
        (folder / f"build-{operator}-{target}-{os.getppid()}-{os.getpid()}-{secrets.token_hex(4)}").touch()
        while operator in self.options.hold and not (folder / "go").exists():
            time.sleep(0.05)
        request.engine.write_text(f"{operator} {target}")
