"""Where a test's engines run: on a simulated GPU always, and on a real one where there is one."""

import dataclasses

import pytest

from seamline.nvidia.device import find_device
from seamline.nvidia.editions import RTX, STANDARD
from seamline.nvidia.library import load_library
from seamline.runtime import load
from tests.runtime.simulation import SimulatedGpu

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(find_device() is None, reason="needs an NVIDIA GPU")]


class Rig:
    def __init__(self, gpu, settings):
        self.gpu, self.settings = gpu, settings

    def prepare(self, made):
        lifted = made.manifest.provenance.toolchains[0].lifted_scalars
        for part in made.manifest.partitions:
            if self.gpu and part.engine:
                self.gpu.register(made.files[part.engine], made.files[part.onnx], part, lifted)
        return made

    def load(self, made, **options):
        return load(self.prepare(made).path, device="gpu", **options)


def simulated(monkeypatch):
    library = load_library(RTX.name)
    # Makes the runtime capture graphs, as it does for the other edition.
    monkeypatch.setattr(library, "edition", dataclasses.replace(RTX, captures_itself=False))
    gpu = SimulatedGpu()
    gpu.install(monkeypatch, library.trt)
    return Rig(gpu, {})


def real():
    edition = STANDARD if STANDARD.version() else RTX
    return Rig(None, {"edition": edition, "targets": (find_device().capability,)})


RIGS = ["simulated", pytest.param("real", marks=needs_gpu)]


def rig_named(name, monkeypatch):
    return simulated(monkeypatch) if name == "simulated" else real()
