"""Running NEON kernels under qemu: a plan, its code and its data become one static Arm program."""

import ctypes
import struct
import subprocess

import torch

from firesteel.backends import backend_of
from firesteel.build.codegen import build_image
from firesteel.capture.trace import capture
from firesteel.driver.options import Options
from firesteel.driver.quantization import input_names, quantized
from firesteel.ir.image import Job
from firesteel.ir.plan import External, Launch, Owned, Scratch
from firesteel.ir.target import TARGETS
from firesteel.pytorch import eager
from firesteel.runtime.weights import Weights

BASE = 0x400000
RETURN, CALL_X9, SYSTEM_CALL, TRAP = 0xD65F03C0, 0xD63F0120, 0xD4000001, 0xD4200000
WRITE, EXIT = 64, 93


def moves(**registers):
    """Instructions that set registers, given as x0=..., to 32-bit numbers."""
    return [
        opcode | (value >> shift & 0xFFFF) << 5 | int(name[1:])
        for name, value in registers.items()
        for opcode, shift in ((0xD2800000, 0), (0xF2A00000, 16))
    ]


class Program:
    def __init__(self):
        self.memory = bytearray(128)  # room for the headers

    def add(self, data):
        self.memory += bytes(-len(self.memory) % 64) + data
        return BASE + len(self.memory) - len(data)

    def add_code(self, instructions):
        return self.add(struct.pack(f"<{len(instructions)}I", *instructions))

    def add_tensor(self, x):
        span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return self.add(ctypes.string_at(x.data_ptr(), span * x.itemsize))

    def add_image(self, image, symbols):
        code = bytearray(image.code)
        for offset, name in image.imports:
            struct.pack_into("<Q", code, offset, symbols(name))
        return self.add(code) + image.entry

    def run(self, entry, path):
        size = len(self.memory)
        header = struct.pack("<16sHHIQQQI6H", b"\x7fELF\2\1\1", 2, 183, 1, entry, 64, 0, 0, 64, 56, 1, 0, 0, 0)
        header += struct.pack("<II6Q", 1, 7, 0, BASE, BASE, size, size, 4096)
        path.write_bytes(header + self.memory[len(header) :])
        path.chmod(0o700)
        return subprocess.run(["qemu-aarch64", path], timeout=300, stdout=subprocess.PIPE)

    def fill(self, tensors, main, path):
        """With what the instructions of `main` write."""
        finished = self.run(self.add_code([*main, *moves(x0=0, x8=EXIT), SYSTEM_CALL]), path)
        assert (finished.returncode, len(finished.stdout)) == (0, sum(x.nbytes for x in tensors))
        start = 0
        for x in tensors:
            ctypes.memmove(x.data_ptr(), finished.stdout[start : start + x.nbytes], x.nbytes)
            start += x.nbytes


def run_kernel_on_neon(image, calls, path):
    """Each call has a count of tasks, tensors of which the kernel writes the last, and sizes."""
    program, main = Program(), []
    kernel = program.add_image(image, None)
    program.add(bytes(1 << 16))
    for tasks, tensors, sizes in calls:
        words = [*map(program.add_tensor, tensors), *sizes]
        arguments = program.add(struct.pack(f"<{len(words)}q", *words))
        main += [*moves(x0=0, x1=tasks, x2=arguments, x9=kernel), CALL_X9]
        main += [*moves(x0=1, x1=words[len(tensors) - 1], x2=tensors[-1].nbytes, x8=WRITE), SYSTEM_CALL]
    program.fill([tensors[-1] for _, tensors, _ in calls], main, path)


def run_on_neon(function, args, path, target=TARGETS["neon"], quantize=None):
    """The tensors that `function` returns, and the plan that computed them."""
    with torch.no_grad():
        traced = capture(function, args, {}, symbolic=lambda *_: False, strict=True)
    traced = quantized(traced, Options(quantize=quantize), input_names(traced))
    plan, program = backend_of(target).plan(traced.lower()), Program()
    weights = Weights(plan)
    prepared = weights.prepare_from(*(traced.inputs[position] for position in weights.positions))
    pieces = dict(zip(weights.buffers, prepared.pieces, strict=True))
    arena, heap = program.add(bytes(plan.arena_bytes)), program.add(bytes(1 << 16))
    addresses, owned = [], {}
    for number, buffer in enumerate(plan.buffers):
        if isinstance(buffer, Scratch):
            addresses.append(arena + buffer.offset)
            continue
        if isinstance(buffer, Owned):
            x = owned[number] = torch.empty_strided(buffer.shape, buffer.strides, dtype=getattr(torch, buffer.dtype))
        elif isinstance(buffer, External):
            x = traced.inputs[buffer.position]
        else:
            x = pieces[number].tensor if number in pieces else torch.zeros(2, dtype=torch.int64)
        addresses.append(program.add_tensor(x))
    program.add(bytes(1 << 16))  # code on a page that is written would be translated again and again
    stubs = {"malloc": program.add_code([*moves(x0=heap), RETURN]), "free": program.add_code([RETURN])}
    trap = program.add_code([TRAP])
    images = [build_image(Job(target, *built)) for built in plan.kernels]
    kernels = [program.add_image(image, lambda name: stubs.get(name, trap)) for image in images]
    main = []
    for step in (step for step in plan.steps if isinstance(step, Launch)):
        words = [addresses[buffer] + offset for buffer, offset in step.buffers]
        arguments = program.add(struct.pack(f"<{len(words)}q", *words))
        main += [*moves(x0=0, x1=step.tasks, x2=arguments, x9=kernels[step.kernel]), CALL_X9]
    for number, x in owned.items():
        main += [*moves(x0=1, x1=addresses[number], x2=x.nbytes, x8=WRITE), SYSTEM_CALL]
    program.fill(owned.values(), main, path)
    return [eager.view_of(owned[window.source], window, {}) for window in plan.outputs], plan
