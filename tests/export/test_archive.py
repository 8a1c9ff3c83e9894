import tempfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seamline.errors import JobCancelledError
from seamline.export.archive import Archive


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.lists(st.binary(max_size=9000), max_size=3), max_size=4))
def test_the_bytes_told_on_the_way_are_those_of_the_finished_file(members):
    told = []
    with (
        tempfile.TemporaryDirectory() as folder,
        Archive(path := Path(folder, "a.zip"), told.append) as archive,
    ):
        for number, chunks in enumerate(members):
            archive.add(str(number), sum(map(len, chunks)), chunks)
        archive.finish()
        assert b"".join(told) == path.read_bytes()
        with zipfile.ZipFile(path) as written:
            assert list(map(written.read, written.namelist())) == list(map(b"".join, members))


def test_an_archive_that_is_stopped_leaves_no_file(tmp_path):
    def chunks():
        yield b"half"
        archive.stop()
        yield b"more"

    with pytest.raises(JobCancelledError), Archive(tmp_path / "a.zip") as archive:
        archive.add("a", 8, chunks())
    assert not list(tmp_path.iterdir())
