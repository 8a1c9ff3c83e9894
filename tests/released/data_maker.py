"""How data.tar.xz was made. Run it in a checkout of release 0.1.0, with that checkout's Python:

PYTHONPATH=. python data_maker.py data.tar.xz
"""

import io
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from tests.api.project import MODEL, OPTIONS, npz
from tests.service import running_service


def dataset():
    """That release took the two .npz files, and passed over the others without a word."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for rows in (1, 3):
            archive.writestr(f"rows{rows}.npz", npz(x=np.full((rows, 4), rows, np.float32)))
        archive.writestr("labels.csv", "cat,dog")
        with archive.open("statistics/mean.npy", "w") as member:
            np.save(member, np.zeros(4))
    return buffer.getvalue()


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(target):
    folder = Path(tempfile.mkdtemp(prefix="seamline-"))
    with running_service(folder) as service:
        ids = {
            "model_id": service.http.post("/v1/models?name=net.onnx", content=MODEL).json()["id"],
            "dataset_id": service.http.post("/v1/datasets?name=set.zip", content=dataset()).json()["id"],
        }
        request = ids | OPTIONS | {"min_partition_size": 1}
        job = service.http.post("/v1/jobs", json=request | {"labels": {"left": "succeeded"}}).json()
        assert service.http.get(f"/v1/jobs/{job['id']}?wait=120").json()["state"] == "succeeded"
        service.stop()
    with running_service(folder, workers=0) as service:
        # That release had no limit on a list.
        queued = request | {"labels": {"left": "queued"}, "exclude_ops": ["Cos"] * 50_001}
        service.http.post("/v1/jobs", json=queued).raise_for_status()
        service.stop()
    with tarfile.open(target, "w:xz") as archive:
        archive.add(folder / "data", "data", filter=anonymous)


if __name__ == "__main__":
    main(sys.argv[1])
