"""Where kernels run. The two kinds of device differ in nothing else that a variant does."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, TypeAlias

import torch

from firesteel.ir.cubin import Cubin
from firesteel.ir.dtypes import DType
from firesteel.pytorch.torch_private import read_address
from firesteel.runtime.gpu import launcher

Place: TypeAlias = tuple[torch.Tensor, int]  # so many bytes after a tensor's first element
Kernel: TypeAlias = Callable[[int, Sequence[Place], Sequence[int], Any], None]  # blocks, buffers, sizes and stream


class Device:
    """Triton's interpreter, where a kernel has finished when its launch returns."""

    def __init__(self, place: torch.device) -> None:
        self.place = place

    def load(self, cubin: Cubin) -> Kernel:
        from firesteel.runtime.gpu.interpreter import Interpreted

        run = Interpreted(cubin)
        return lambda blocks, places, sizes, _: run(blocks, list(map(flat_at, places, cubin.buffers)), sizes)

    def selected(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def stream(self) -> Any:
        """The caller's stream."""
        return None

    def is_capturing(self) -> bool:
        return False

    def finish(self) -> None:
        """Wait for the caller's stream."""

    def lend(self, tensors: Sequence[torch.Tensor], streams: set[Any]) -> None:
        """Once freed, `tensors` are not reused until the caller's stream is done. `streams` are already recorded."""

    def random_state(self) -> Callable[[], object]:
        """A function that restores the generators to their current state."""
        state = torch.get_rng_state()
        return lambda: torch.set_rng_state(state)


class Gpu(Device):
    def __init__(self, place: torch.device) -> None:
        super().__init__(place)
        # CUDA graphs take turns, since they share cuBLAS's workspace.
        self._turn, self._turn_ended = threading.RLock(), torch.cuda.Event()

    def load(self, cubin: Cubin) -> Kernel:
        function = launcher.Function(cubin, self.place.index or 0)

        def launch(blocks: int, places: Sequence[Place], sizes: Sequence[int], stream: Any) -> None:
            function.launch(blocks, [read_address(x) + offset for x, offset in places], sizes, stream.cuda_stream)

        return launch

    def selected(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.place)

    def stream(self) -> Any:
        return torch.cuda.current_stream(self.place)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def finish(self) -> None:
        self.stream().synchronize()

    def lend(self, tensors: Sequence[torch.Tensor], streams: set[Any]) -> None:
        if tensors and (stream := self.stream()).cuda_stream not in streams:
            for x in tensors:
                x.record_stream(stream)
            streams.add(stream.cuda_stream)

    def random_state(self) -> Callable[[], object]:
        restore_host, state = super().random_state(), torch.cuda.get_rng_state(self.place)

        def restore() -> None:
            restore_host()
            torch.cuda.set_rng_state(state, self.place)

        return restore

    @contextmanager
    def turn(self) -> Iterator[int]:
        """What is queued inside runs after what was queued in every earlier turn, on whatever stream."""
        with self._turn:
            stream = self.stream()
            stream.wait_event(self._turn_ended)  # no wait, while it has never been recorded
            try:
                yield stream.cuda_stream
            finally:
                self._turn_ended.record(stream)


@cache
def gpu_at(place: torch.device) -> Gpu:
    return Gpu(place)


def flat_at(place: Place, dtype: DType) -> torch.Tensor:
    """All of the storage from `place` onwards, as one row."""
    (x, offset), kind = place, getattr(torch, dtype)
    storage, first = x.untyped_storage(), (int(x.storage_offset()) * x.itemsize + offset) // kind.itemsize
    count = storage.nbytes() // kind.itemsize - first
    flat = torch.empty(0, dtype=kind, device=x.device)
    return flat.set_(storage, first, (count,), (1,)) if count > 0 else flat  # type: ignore[call-overload]
