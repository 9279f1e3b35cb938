"""Build jobs and the machine code that they produce."""

from firesteel.ir.frozen import frozen
from firesteel.ir.kernel import Kernel
from firesteel.ir.schedule import Schedule
from firesteel.ir.target import Target


@frozen
class Job:
    """One kernel to build or, with no kernel, the entry point that every program shares.

    One that is `exported` is for a shared library. Its image holds an ELF object that has yet to be linked, and its
    entry point is the library's C interface.
    """

    target: Target
    kernel: Kernel | None = None
    schedule: Schedule | None = None
    exported: bool = False


@frozen
class Image:
    """Linked machine code that runs at any address aligned to 64 bytes."""

    code: bytes
    entry: int  # where the function starts
    imports: tuple[tuple[int, str], ...] = ()  # where to write the 8-byte address of each symbol
