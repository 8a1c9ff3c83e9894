import hashlib
import json
import os
import zipfile

import pytest

from seamline.errors import SeamlineError
from seamline.export.bundle import write_bundle
from tests.runtime.bundles import cut_at_nonzero


@pytest.fixture(scope="module")
def cut(tmp_path_factory):
    return cut_at_nonzero(tmp_path_factory.mktemp("cut"))


def test_the_manifest_hashes_every_other_file(cut):
    with zipfile.ZipFile(cut.path) as archive:
        *rest, last = archive.namelist()
        hashes = {name: hashlib.sha256(archive.read(name)).hexdigest() for name in rest}
        assert json.loads(archive.read(last))["files"] == hashes == cut.manifest.files
        assert {entry.compress_type for entry in archive.infolist()} == {zipfile.ZIP_STORED}
    assert hashes.keys() == cut.files.keys()


def test_the_bytes_depend_on_neither_order_nor_time(cut, tmp_path):
    os.utime(cut.files["parts/p0.onnx"], (0, 10**9))
    write_bundle(tmp_path / "again.zip", cut.manifest, dict(reversed(cut.files.items())))
    assert (tmp_path / "again.zip").read_bytes() == cut.path.read_bytes()


def test_a_file_beyond_the_plain_zip_limit_is_written_as_zip64(cut, tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1000)
    write_bundle(tmp_path / "large.zip", cut.manifest, cut.files)
    with zipfile.ZipFile(tmp_path / "large.zip") as archive:
        assert archive.getinfo("engines/p0.engine").extract_version == zipfile.ZIP64_VERSION
        assert archive.testzip() is None


def test_a_manifest_that_names_a_missing_file_is_not_written(cut, tmp_path):
    files = {name: path for name, path in cut.files.items() if name != "engines/p2.engine"}
    with pytest.raises(SeamlineError, match=r"p2 names 'engines/p2\.engine'"):
        write_bundle(tmp_path / "bundle.zip", cut.manifest, files)
    assert not list(tmp_path.iterdir())
