"""Finding the GPU."""

from __future__ import annotations

import ctypes
import functools
import sys

from seamline.errors import ExecutionError
from seamline.schema.device import Device


@functools.cache
def find_device() -> Device | None:
    """The first GPU that `CUDA_VISIBLE_DEVICES` shows, or None. Takes no memory on it and prints nothing."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        from cuda.bindings import driver
    except (OSError, ImportError):
        return None
    from seamline.nvidia.cuda import checked

    attribute = driver.CUdevice_attribute
    try:
        checked(driver.cuInit(0))
        gpu = checked(driver.cuDeviceGet(0))
        major = checked(
            driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu)
        )
        minor = checked(
            driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu)
        )
        version = checked(driver.cuDriverGetVersion())
        return Device(
            name=checked(driver.cuDeviceGetName(256, gpu)).partition(b"\0")[0].decode(errors="replace"),
            capability=f"sm{major}{minor}",
            memory_bytes=checked(driver.cuDeviceTotalMem(gpu)),
            driver=f"{version // 1000}.{version % 1000 // 10}",
        )
    except (ExecutionError, RuntimeError):
        # A driver without a visible GPU, or the stub that CUDA images carry.
        return None


def capability_number(capability: str) -> int:
    """'sm120' as 120, which orders GPUs by age."""
    return int(capability.removeprefix("sm"))
