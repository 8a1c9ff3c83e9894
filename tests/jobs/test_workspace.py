import contextlib
import os

from seamline.jobs.workspace import Workspace


def test_a_folder_goes_although_a_stopped_job_still_writes_to_it(store, monkeypatch):
    rmdir = os.rmdir

    def after_a_late_write(*given, **named):
        with contextlib.suppress(FileNotFoundError):
            (folder / "late.engine").touch()
        rmdir(*given, **named)

    with contextlib.closing(Workspace(store, "worker")) as workspace, monkeypatch.context() as patch:
        with workspace.folder() as folder:
            patch.setattr(os, "rmdir", after_a_late_write)
        assert [each.name for each in folder.parent.iterdir()] == ["lock"]
