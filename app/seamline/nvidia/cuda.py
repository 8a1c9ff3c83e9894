"""The few CUDA driver calls that the runtime makes. Addresses are plain integers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from seamline.errors import ExecutionError

if TYPE_CHECKING:
    from numpy.typing import NDArray


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a cuda-bindings call, which returns its status first."""
    if result[0]:
        raise ExecutionError(f"A CUDA call failed with {result[0].name}.")
    return result[1] if len(result) > 1 else None


class Gpu:
    """One stream on the first visible GPU, in the primary context that TensorRT and ONNX Runtime share."""

    def __init__(self) -> None:
        from cuda.bindings import driver

        self._driver: Any = driver
        checked(driver.cuInit(0))
        # Never released: TensorRT and ONNX Runtime keep state in it for as long as the process lives.
        self._context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(0))))
        self.activate()
        self._stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        self.stream = int(self._stream)

    def activate(self) -> None:
        """Make the context current in the calling thread."""
        checked(self._driver.cuCtxSetCurrent(self._context))

    def close(self) -> None:
        self._driver.cuStreamDestroy(self._stream)

    def free_bytes(self) -> int:
        return int(checked(self._driver.cuMemGetInfo()))

    def allocate(self, size: int) -> int:
        return int(checked(self._driver.cuMemAlloc(size)))

    def free(self, address: int) -> None:
        """Wait for the work that may use `address`, then free it. After a fault, there is nothing to add."""
        self._driver.cuStreamSynchronize(self._stream)
        self._driver.cuMemFree(address)

    def upload(self, address: int, array: NDArray[Any]) -> None:
        checked(self._driver.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, self._stream))

    def download(self, array: NDArray[Any], address: int) -> None:
        checked(self._driver.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, self._stream))
        self.wait()

    def wait(self) -> None:
        checked(self._driver.cuStreamSynchronize(self._stream))

    def capture(self, enqueue: Callable[[], bool]) -> Any:
        """Record what `enqueue` puts on the stream, without running it. None if it cannot be recorded."""
        driver = self._driver
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        checked(driver.cuStreamBeginCapture(self._stream, mode))
        try:
            enqueued = enqueue()
        finally:
            failed, graph = driver.cuStreamEndCapture(self._stream)
        if failed:
            return None
        failed, executable = driver.cuGraphInstantiate(graph, 0) if enqueued else (True, None)
        driver.cuGraphDestroy(graph)
        return None if failed else executable

    def replay(self, graph: Any) -> None:
        checked(self._driver.cuGraphLaunch(graph, self._stream))

    def discard(self, graph: Any) -> None:
        self._driver.cuGraphExecDestroy(graph)
