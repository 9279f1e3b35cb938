"""From planned variants to the files of an export."""

import keyword
import os
import re
import secrets
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import resources
from math import prod
from pathlib import Path
from typing import BinaryIO

from firesteel.export import abi, description
from firesteel.export.description import Port
from firesteel.export.header import header_of
from firesteel.export.instructions import Planned, build_of, slot_of
from firesteel.export.interface import Interface, Layout, Leaf, check_layouts
from firesteel.export.native.function import symbol_of
from firesteel.export.shared_object import SharedObject
from firesteel.export.targets import name_of
from firesteel.export.weights import WeightsFile
from firesteel.ir.dtypes import BYTES
from firesteel.ir.index import SMALLEST_SYMBOL, symbols_in
from firesteel.ir.signature import Pattern, Plain
from firesteel.ir.target import Target

_TAKEN = {
    "c",
    "m",
    "pthread",
    "firesteel",
    "numpy",
    *sys.stdlib_module_names,
}  # libraries and modules that it would hide


def check_name(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name) or keyword.iskeyword(name):
        raise ValueError(
            f"The name {name!r} is not valid. It begins C's functions and names a Python module, so it must be a "
            "letter and up to 99 more letters, digits and underscores, and no keyword of Python."
        )
    if name in _TAKEN or name.lower() == "firesteel":
        raise ValueError(f"The name {name!r} is that of a standard library or module. Choose another.")


def file_names(name: str) -> dict[str, str]:
    return {"library": f"lib{name}.so", "header": f"{name}.h", "weights": f"{name}.weights", "loader": f"{name}.py"}


@contextmanager
def replacing(folder: Path, name: str) -> Iterator[dict[str, BinaryIO]]:
    """New files, which take the old ones' places once all are whole. A process that has mapped those keeps them."""
    folder.mkdir(parents=True, exist_ok=True)
    files: dict[str, BinaryIO] = {}
    try:
        for role in file_names(name):
            files[role] = open(folder / f".firesteel-{secrets.token_hex(8)}.partial", "xb")  # noqa: SIM115
        yield files
        for file in files.values():
            file.close()
        for role, file_name in file_names(name).items():
            os.replace(files[role].name, folder / file_name)
    finally:
        for file in files.values():
            with suppress(OSError):
                file.close()
            with suppress(OSError):
                os.unlink(file.name)


def write(
    files: Mapping[str, BinaryIO], name: str, interface: Interface, builds: Mapping[Target, Sequence[Planned]],
    runtime: bytes, weights: WeightsFile,
) -> None:  # fmt: skip
    """`runtime` is the object of the C interface, and `weights` has all that the variants have `stored`."""
    variants = next(iter(builds.values()))
    inputs = [
        _port(leaf, at, [x.inputs[at] for x in variants], leaf.is_number, any(at in x.written for x in variants))
        for at, leaf in enumerate(interface.inputs)
    ]
    outputs = [
        _port(leaf, len(inputs) + at, [x.outputs[at] for x in variants], is_number=False, is_written=True)
        for at, leaf in enumerate(interface.outputs)
    ]
    kernels = [elf for planned in builds.values() for x in planned for elf in x.objects]
    shared = SharedObject([runtime, *kernels], description.SYMBOL)
    signature = interface.signature([at for at, port in enumerate(inputs) if port.is_written])
    library = description.Library(
        signature, _shapes(inputs, variants), ", ".join(map(name_of, builds)), weights.finish(),
        weights.state_bytes, inputs, outputs,
        [build_of(name_of(x), x, planned, lambda elf: shared.distance(elf, "kernel")) for x, planned in builds.items()],
    )  # fmt: skip
    exports = {f"{name}_{function}": shared.distance(runtime, symbol_of(function)) for function in abi.FUNCTIONS}
    files["library"].write(shared.finish(file_names(name)["library"], exports, description.encode(library)))
    files["header"].write(header_of(name, library).encode())
    loader = resources.files(__package__).joinpath("loader.py").read_text()
    files["loader"].write(loader.replace('_NAME = "model"', f'_NAME = "{name}"').encode())


def _port(leaf: Leaf, at: int, layouts: Sequence[Layout], is_number: bool, is_written: bool) -> Port:
    check_layouts(leaf.name, layouts)
    dtype, axes = layouts[0].dtype, zip(*(x.shape for x in layouts), strict=True)
    shape = [sizes[0] if isinstance(sizes[0], int) and len({*sizes}) == 1 else abi.VARIES for sizes in axes]
    size = 0 if abi.VARIES in shape else prod(shape) * BYTES[dtype]
    name = leaf.name.replace("\0", "\\0")
    return Port(name, abi.dtype_code(dtype), dtype, BYTES[dtype], shape, size, slot_of(at), is_number, is_written)


def _shapes(inputs: Sequence[Port], variants: Sequence[Planned]) -> str:
    """Those that each variant takes, in words."""

    def described(x: Planned) -> str:
        parts = [
            _number(port, x.numbers[at]) if port.is_number else f"{port.name}[{', '.join(map(str, layout.shape))}]"
            for at, (port, layout) in enumerate(zip(inputs, x.inputs, strict=True))
        ]
        symbols = symbols_in(size for layout in x.inputs for size in layout.shape)
        limits = [f"{', '.join(map(str, symbols))} >= {SMALLEST_SYMBOL}"] * bool(symbols) + [*map(str, x.conditions)]
        return " ".join(parts) + f" with {' and '.join(limits)}" * bool(limits)

    return "; or ".join(dict.fromkeys(map(described, variants)))


def _number(port: Port, pattern: Pattern) -> str:
    return f"{port.name}={pattern.value:d}" if isinstance(pattern, Plain) else f"{port.name} like that of its calls"
