"""A seeded fuzz: whatever the bytes, a reader gives a usable result or refuses, and writes nowhere else.

FUZZ_ROUNDS=100 runs a hundred times as many files.
"""

import io
import os
import random
import zipfile

import numpy as np
import onnx
import pytest

from seamline.errors import InputError
from seamline.graph.load import load
from seamline.graph.normalise import normalise
from seamline.graph.samples import describe_samples, read_samples
from seamline.graph.save import save
from seamline.schema.config import PipelineConfig
from tests.graph import forms
from tests.graph.forms import FORMS, X, npy, npz, tarred, zipped
from tests.graph.layouts import POLYGRAPHY, tensor

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1"))
CONFIG = PipelineConfig(max_unpacked_bytes=1 << 24)
NUMBERS = [0, 1, 2, 3, 5, 8, 9, 16, 99, -1, 2**31 - 1, 2**40, -(2**63)]
WORDS = ["", "x", "y", "a", "b", "w", "../w", "/w", "If", "Loop", "Constant", "Block", "lib", "value", "\0"]


def scramble_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        # Headers are at the two ends of a file, and weights in between.
        reach = min(len(data), rng.choice([150, 600, len(data)]))
        at = rng.choice([rng.randrange(reach + 1), len(data) - rng.randrange(reach + 1)])
        patch = rng.choice([rng.randbytes(1), rng.randbytes(4), b"\xff" * 4, b"\0", b"9"])
        if rng.random() < 0.85:
            data[at : at + len(patch)] = patch
        else:
            data[at : rng.choice([at, at + 4, len(data)])] = patch
    return bytes(data)


def scramble_member(data, rng):
    """Damage under a sound checksum, which bytes changed from outside never get past."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = rng.choice(sorted(members))
    members[name] = (scramble_member if name.endswith(".npz") else scramble_bytes)(members[name], rng)
    return zipped(members)


def scramble_fields(model, rng):
    """A well-formed protobuf that is a strange model."""
    messages = [model]
    for message in messages:
        for field, value in message.ListFields():
            if field.message_type:
                messages.extend(value if field.is_repeated else [value])
    for message in rng.choices(messages, k=rng.randint(1, 2)):
        known = [field for field, _ in message.ListFields()]
        field = rng.choice(known if known and rng.random() < 0.7 else list(message.DESCRIPTOR.fields))
        value = getattr(message, field.name)
        new = rng.choice(WORDS if field.type == field.TYPE_STRING else NUMBERS)
        try:
            if field.is_repeated and value and rng.random() < 0.4:
                del value[rng.randrange(len(value))]
            elif field.is_repeated and field.message_type:
                value.append(rng.choice(list(value))) if value else value.add()
            elif field.is_repeated:
                value.insert(rng.randint(0, len(value)), new)
            elif field.message_type:
                message.ClearField(field.name) if message.HasField(field.name) else value.SetInParent()
            else:
                setattr(message, field.name, new)
        except (TypeError, ValueError):
            message.ClearField(field.name)
    return model.SerializeToString()


def scramble(data, rng):
    if data.startswith(b"PK") and rng.random() < 0.5:
        return scramble_member(data, rng)
    if data.startswith(b"\x08") and rng.random() < 0.8:
        return scramble_fields(onnx.load_from_string(data), rng)
    return scramble_bytes(data, rng)


def fuzz(original, read, folder, count):
    # Else a reader that refuses everything would pass.
    (folder / "blob").write_bytes(original)
    read(folder / "blob")
    refused = 0
    for seed in range(count * ROUNDS):
        (folder / "blob").write_bytes(scramble(original, random.Random(f"{len(original)}/{seed}")))
        try:
            read(folder / "blob")
        except InputError:
            refused += 1
    assert refused
    assert {path.name for path in folder.iterdir()} <= {"blob", "workspace"}


@pytest.mark.parametrize("name", FORMS)
def test_a_damaged_model_is_refused_or_goes_all_the_way(name, tmp_path):
    def read(path):
        model = load(path, tmp_path / "workspace", CONFIG)
        save(normalise(model, CONFIG, fold=True), tmp_path / "workspace/saved.onnx")

    (tmp_path / "workspace").mkdir()
    FORMS[name](tmp_path / "blob")
    fuzz((tmp_path / "blob").read_bytes(), read, tmp_path, 40)


def test_damaged_constants_are_folded_or_left(tmp_path):
    text = """g (float[2,4] x) => (float[2,4] y) <int64[2] a = {2, 4}, int64[1] b = {0}, bool w = {1}> {
        c = ConstantOfShape<value = float[1] {2}>(a)  d = Gather<axis = 1>(c, b)  e = Concat<axis = 0>(d, d)
        f = ReduceSum(e, b)  y = If(w) <then_branch = t () => (float[2,4] p) { p = Mul(x, f) },
                                        else_branch = e () => (float[2,4] p) { p = Identity(c) }> }"""

    def read(path):
        normalise(load(path, tmp_path / "workspace", CONFIG), CONFIG, fold=True)

    fuzz(forms.parse(text).SerializeToString(), read, tmp_path, 300)


SAMPLE = {"x": X, "words": np.array(["a", "bc"]), "flag": np.array(True)}
DATASETS = {"npz": npz(SAMPLE), "compressed": npz(SAMPLE, np.savez_compressed)}
DATASETS["zip"] = zipped({f"{name}.npz": data for name, data in DATASETS.items()})
DATASETS["arrays"] = tarred({f"first/{name}.npy": npy(array) for name, array in SAMPLE.items()})
DATASETS["tensors"] = zipped(
    {f"first/input_{k}.pb": tensor(array, name) for k, (name, array) in enumerate(SAMPLE.items())}
)
DATASETS["polygraphy"] = (POLYGRAPHY / "inputs.json").read_bytes()


@pytest.mark.parametrize("name", DATASETS)
def test_a_damaged_dataset_is_refused_or_read(name, tmp_path):
    def read(path):
        inputs = describe_samples(path, CONFIG).samples[0].arrays
        read_samples(path, inputs, CONFIG)

    fuzz(DATASETS[name], read, tmp_path, 300)
