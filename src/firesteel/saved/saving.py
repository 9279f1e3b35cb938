"""From a program's variants to a file."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace

import torch

from firesteel.build import cache
from firesteel.driver.compilation import Source
from firesteel.driver.host import resolve_target, target_for
from firesteel.driver.options import Options
from firesteel.errors import FiresteelError
from firesteel.ir.target import CUDA
from firesteel.saved import file, tensors
from firesteel.saved.variants import encode_variant


def save(path: str | os.PathLike[str], name: str, sources: Sequence[Source], options: Options) -> None:
    if options.target == CUDA or any(uses_gpu(source) for source in sources):
        raise FiresteelError(
            f"{name} cannot be saved: it is compiled for a GPU, and a saved program runs only on a CPU.\n"
            "Compile it again in each process: the disk cache keeps its kernels."
        )
    held = {id(x): x for source in sources for x in source.held().values()}
    numbers = {identity: number for number, identity in enumerate(held)}
    views, blocks = tensors.take_apart(list(held.values()))
    variants = [encode_variant(source, {at: numbers[id(x)] for at, x in source.held().items()}) for source in sources]
    program = {
        "name": name,
        "built_for": stamp(options),
        "winograd": options.winograd,
        **({"quantize": options.quantize} if options.quantize else {}),
        "tensors": views,
        "variants": variants,
    }
    code = {f"code.{at}": source.code for at, source in enumerate(sources) if source.code is not None}
    file.write(os.fspath(path), file.Contents(program, code, blocks))


def uses_gpu(source: Source) -> bool:
    """It has an input there, or makes a tensor there."""
    asked = [x.name for step in source.record.steps for name, x in step.kwargs if name == "device" and x is not None]
    return any(device.startswith(CUDA) for device in (*asked, *[spec.device for spec in source.signature.inputs]))


def stamp(options: Options) -> str:
    """A key shared by machines that run the same plans and code. The entry point is always built for the host."""
    machines = replace(target_for(options), threads=1), resolve_target(None, threads=1)
    return cache.key_of("saved", torch.__version__, sys.implementation.cache_tag, repr(machines))
