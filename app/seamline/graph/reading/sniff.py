"""Telling what a file is from its first bytes, since uploads have no suffix."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

HEAD_BYTES = 1024

Container = Literal["zip", "tar", "gzip", "bzip2", "xz"]


class Format(NamedTuple):
    """A kind of file that is taken for a model by mistake."""

    name: str
    """The words after 'It is'."""
    remedy: str

    def __str__(self) -> str:
        return f"{self.name}. {self.remedy}"


_CONTAINERS: tuple[tuple[bytes, Container], ...] = (
    (rb"PK(\x03\x04|\x05\x06|\x07\x08)", "zip"),
    (rb"\x1f\x8b", "gzip"),
    (rb"BZh[1-9](1AY|\x17rE)", "bzip2"),
    (rb"\xfd7zXZ\x00", "xz"),
    (rb"[^\x08].{256}ustar(\x0000|  \x00)", "tar"),
)
_EXPORT = "Export it to ONNX first"
_REPACK = "Pack it as zip, tar or tar.gz"
_PYTORCH = Format("a PyTorch checkpoint", "Export the model with torch.onnx.export")
_TEXT = rb"(\xef\xbb\xbf)?\s*"

# No pattern matches a file that starts as ONNX writers start theirs: with the IR version, field 1.
_OTHER_FORMATS = (
    (rb"\Z", Format("empty", "Check that the download or export finished")),
    (
        _TEXT + rb"version https://(git-lfs|hawser)",
        Format("a git-lfs pointer", "Run `git lfs pull` to get the file that it stands for"),
    ),
    (
        _TEXT + rb"(<!--.*?-->\s*)*<(?i:!doctype html|html|head|body|meta|script|title)",
        Format("an HTML page", "Download the file itself (the raw link), not the page that shows it"),
    ),
    (
        _TEXT + rb"<(\?xml|Error)",
        Format("an XML document, perhaps a server's error", "Download the file again"),
    ),
    (rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c", _PYTORCH),
    (
        rb"\x80[\x02-\x05]",
        Format("a Python pickle, such as a PyTorch checkpoint", "Pickles are never opened"),
    ),
    (rb".{4}\x00{4}\{\s*\"", Format("a safetensors file, which holds weights and no graph", _EXPORT)),
    (rb"GGUF", Format("a GGUF model", _EXPORT)),
    (rb"\x89HDF", Format("an HDF5 file, such as a Keras model", _EXPORT)),
    (rb".{4}TFL3", Format("a TensorFlow Lite model", _EXPORT)),
    (rb".{4}ORTM", Format("in ONNX Runtime's .ort format", "Send the .onnx file that it was made from")),
    (rb"[fp]trt", Format("a TensorRT engine", "Send the .onnx file that it was built from")),
    (rb"\x93NUMPY", Format("a single NumPy array (.npy)", "Check the path")),
    (rb"\x28\xb5\x2f\xfd", Format("compressed with Zstandard", _REPACK)),
    (rb"7z\xbc\xaf", Format("a 7-Zip archive", _REPACK)),
    (rb"Rar!", Format("a RAR archive", _REPACK)),
    (rb"\x89PNG|\xff\xd8\xff|GIF8", Format("an image", "Check the path")),
    (rb"%PDF", Format("a PDF document", "Check the path")),
    (_TEXT + rb"(<\s*)?ir_version\s*:", Format("ONNX in text form", "Save it in binary form with onnx.save")),
    (
        _TEXT + rb"[{\[]\s*[\"{\[\d]",
        Format("a JSON document", "Check the path, and that the download succeeded"),
    ),
    (rb"[\t\n\r -~]+\Z", Format("plain text", "Check the path, and that the download succeeded")),
    (rb"\x00{64}", Format("filled with zeros at its start", "Copy or download it again")),
)


def container(head: bytes) -> Container | None:
    return next((kind for pattern, kind in _CONTAINERS if re.match(pattern, head, re.DOTALL)), None)


def may_be_json(head: bytes) -> bool:
    """Past a byte order mark, blanks and the zeros of UTF-16."""
    return head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith((b"[", b"{"))


def other_format(head: bytes) -> Format | None:
    return next((kind for pattern, kind in _OTHER_FORMATS if re.match(pattern, head, re.DOTALL)), None)


def other_archive(names: Iterable[str]) -> Format | None:
    """The same for formats that are archives inside."""
    leaves = {name.rpartition("/")[2] for name in names}
    if "data.pkl" in leaves or any(leaf.endswith((".pt", ".pth", ".ckpt")) for leaf in leaves):
        return _PYTORCH
    if "saved_model.pb" in leaves or "model.weights.h5" in leaves:
        return Format("a TensorFlow or Keras model", _EXPORT)
    return None
