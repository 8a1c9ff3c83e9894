import hashlib
import tempfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seamline.export.archive import Archive


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.lists(st.binary(max_size=9000), max_size=3), max_size=4))
def test_the_running_hash_is_that_of_the_finished_file(members):
    with tempfile.TemporaryDirectory() as folder, Archive(path := Path(folder, "a.zip")) as archive:
        for number, chunks in enumerate(members):
            archive.add(str(number), sum(map(len, chunks)), chunks)
        assert archive.finish() == hashlib.sha256(path.read_bytes()).hexdigest()
        with zipfile.ZipFile(path) as written:
            assert list(map(written.read, written.namelist())) == list(map(b"".join, members))


def test_an_archive_that_breaks_off_leaves_no_file(tmp_path):
    def chunks():
        yield b"half"
        raise OSError("gone")

    with pytest.raises(OSError, match="gone"), Archive(tmp_path / "a.zip") as archive:
        archive.add("a", 8, chunks())
    assert not list(tmp_path.iterdir())
