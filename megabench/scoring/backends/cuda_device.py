"""The threads, transfers and memory limits of one PyTorch device. The device "cpu" runs the same code in tests."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor

from megabench.arrays import Array
from megabench.errors import MegabenchError

DEVICE_THREAD_COUNT = 2  # One thread prepares a tile while the device processes the other thread's tile.
MAX_SIZE_LIMIT_DIVISOR = 1 << 12  # The temporaries then take under 1 MB, so a smaller tile cannot help.


class Device:
    """A PyTorch device, and a thread pool that does all its work.

    The pool has DEVICE_THREAD_COUNT threads, so memory use is independent of the core count. Autocast and inference
    mode are thread-local, so the caller's settings do not affect these threads.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._size_limit_divisor = 1
        # A new thread defaults to cuda:0, where PyTorch would otherwise create a second context.
        initialiser = None if name == "cpu" else partial(torch.cuda.set_device, name)
        self._pool = ThreadPoolExecutor(DEVICE_THREAD_COUNT, initializer=initialiser)

    def run_function[T](self, function: Callable[..., T], *arguments: object) -> T:
        """Call `function` on a device thread. If memory runs out, halve the size limits and call it again."""
        return self._pool.submit(self._retry_with_less_memory, partial(function, *arguments)).result()

    def scale_size_limit(self, size: int) -> int:
        """Return the size limit `size`, halved once for each time that memory has run out."""
        return max(1, size // self._size_limit_divisor)

    def get_free_bytes(self) -> float:
        return np.inf if self.name == "cpu" else torch.cuda.mem_get_info(self.name)[0]

    def upload_array(self, values: Array | Tensor) -> Tensor:
        """Enqueue a copy of `values` to the device without waiting for it.

        PyTorch's pinned allocator reuses a staging buffer only after its copy has finished.
        """
        if isinstance(values, np.ndarray):
            values = torch.from_numpy(np.require(values, requirements=("C", "W")))
            values = values if self.name == "cpu" or not values.numel() else values.pin_memory()
            return values.to(self.name, non_blocking=True)
        return values.detach().to(self.name)

    def prefetch_array(self, values: Array | Tensor) -> Callable[[], Tensor]:
        """Start uploading `values` on a separate stream. The returned function makes the current stream wait for it."""
        if self.name == "cpu" or isinstance(values, Tensor):
            return partial(self.upload_array, values)
        with torch.cuda.stream(self._get_copy_stream()):
            tensor = self.upload_array(values)
            copy_event = torch.cuda.current_stream().record_event()

        def wait_for_upload() -> Tensor:
            stream = torch.cuda.current_stream()
            stream.wait_event(copy_event)
            tensor.record_stream(stream)  # Otherwise the next upload could reuse its memory while kernels read it.
            return tensor

        return wait_for_upload

    def _get_copy_stream(self) -> torch.cuda.Stream:
        """Return the device's upload stream. All backends share it, because the allocator caches memory by stream."""
        if self.name not in _copy_streams:
            _copy_streams[self.name] = torch.cuda.Stream(self.name)
        return _copy_streams[self.name]

    def _retry_with_less_memory[T](self, function: Callable[[], T]) -> T:
        while True:
            try:
                return function()
            except torch.OutOfMemoryError as error:
                if self._size_limit_divisor >= MAX_SIZE_LIMIT_DIVISOR:
                    raise MegabenchError(
                        f"The GPU {self.name} ran out of memory at the smallest block size. Free memory on it, or use "
                        "--engine int8."
                    ) from error
                self._size_limit_divisor *= 2


_copy_streams: dict[str, torch.cuda.Stream] = {}


def download_tensors(*tensors: Tensor) -> list[Array]:
    """Copy int64 and float64 tensors to the host in one transfer, which is one synchronisation."""
    packed_values = torch.cat([tensor.reshape(-1).view(torch.int64) for tensor in tensors]).cpu().numpy()
    chunks = np.split(packed_values, np.cumsum([tensor.numel() for tensor in tensors])[:-1])
    return [
        chunk.view(np.float64 if tensor.is_floating_point() else np.int64).reshape(tuple(tensor.shape))
        for chunk, tensor in zip(chunks, tensors, strict=True)
    ]
