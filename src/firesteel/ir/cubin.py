"""A GPU kernel. It is wrapped in an `Image`, so the workers, the cache and the tuner need no GPU case."""

import linecache
from typing import Any

from firesteel.ir import serial
from firesteel.ir.calls import EagerCall
from firesteel.ir.dtypes import DType
from firesteel.ir.frozen import frozen
from firesteel.ir.image import Image
from firesteel.ir.index import Formula

FUNCTION = "kernel"  # its name in the source and in the binary
ALIGNMENT = 16  # bytes; every address passed to a kernel is aligned to this


@frozen
class Cubin:
    """A kernel that is launched on a line of `Launch.tasks` blocks, each of `warps` warps.

    Its parameters are the address of each buffer, each of `symbols` as an int64, and `hidden` null pointers.
    A bool buffer is read as uint8.

    With a `library` call, PyTorch first computes the contraction. The call's windows name the launch's buffers and
    count from their addresses. Its one result is the last of `buffers`, which the launch does not list.
    """

    source: str  # a Triton module
    buffers: tuple[DType, ...]
    symbols: tuple[Formula, ...]
    warps: int
    library: EagerCall | None = None
    hidden: int = 0  # Triton's own parameters, for scratch memory that no kernel here uses
    shared_bytes: int = 0  # dynamic shared memory
    registers: int = 0  # per thread
    spilled_bytes: int = 0
    tensor_cores: bool = False  # whether it uses tensor core instructions
    binary: bytes = b""  # empty for the interpreter

    def definitions(self) -> dict[str, Any]:
        """Run the source, and return its globals. Triton reads a function's text back through `linecache`."""
        name = f"<firesteel kernel {hash(self.source):x}>"
        linecache.cache[name] = (len(self.source), None, self.source.splitlines(keepends=True), name)
        exec(compile(self.source, name, "exec"), names := {"__name__": "firesteel_kernel"})
        return names

    def image(self) -> Image:
        facts = tuple(getattr(self, name) for name in self.__dataclass_fields__ if name != "binary")
        return Image(serial.dumps(facts).encode() + b"\n" + self.binary, 0)

    @staticmethod
    def of(image: Image) -> "Cubin":
        facts, _, binary = image.code.partition(b"\n")
        return Cubin(*serial.loads(facts), binary=binary)  # type: ignore[misc]
