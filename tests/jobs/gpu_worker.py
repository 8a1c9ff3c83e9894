"""A worker process that claims to have a GPU, for which it says its backends build: gpu_worker.py sm89."""

import sys

from seamline.cli.main import main
from seamline.jobs import describe, worker
from seamline.schema.device import Device

if __name__ == "__main__":
    device = Device(name="A GPU", capability=sys.argv[1], memory_bytes=2**34, driver="13.0")

    def describe_with_gpu(settings):
        found = describe.describe_worker(settings)
        backends = tuple(backend.model_copy(update={"needs_gpu": True}) for backend in found.backends)
        return found.model_copy(update={"device": device, "backends": backends})

    worker.describe_worker = describe_with_gpu
    sys.argv[1:] = ["worker"]
    main()
