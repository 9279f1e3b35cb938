"""Describing a library's inputs and outputs, and checking the tensors that a call gives for them."""

from collections.abc import Iterator
from contextlib import contextmanager

from firesteel.cpu.code import Reg
from firesteel.export import abi
from firesteel.export.abi import Status
from firesteel.export.description import ADDRESS, AXES, NUMBER, SIZE, Port
from firesteel.export.native.function import Function, Record


def emit() -> list[Function]:
    version, signature = Function("version", 0), Function("signature", 0)
    version.give(abi.VERSION)
    signature.give(signature.library().pointer("signature"))
    return [version, signature, _describe("inputs"), _describe("outputs"), _report_shapes()]


@contextmanager
def each_tensor(code: Function, side: str, tensors: Reg, frame: Reg) -> Iterator[tuple[Record, Reg, Reg]]:
    """A loop over the "inputs" or the "outputs": each one's port, its tensor and its slots."""
    with code.library().each(side, Port) as (at, port):
        yield port, code.at(tensors, code.times(at, abi.TENSOR_WORDS)), code.at(frame, port.word("slot"))


def set_shape(code: Function, tensor: Reg, port: Record, shape: Reg) -> None:
    """With all else that is known of it, but for its memory."""
    code.set_word(tensor, abi.NAME, port.pointer("name"))
    code.set_word(tensor, abi.DTYPE, port.word("dtype"))
    code.set_word(tensor, abi.RANK, rank := port.length("shape"))
    with code.loop(0, rank) as axes:
        code.set_word(code.at(tensor, abi.SHAPE), axes.counter, code.word(shape, axes.counter))


def _describe(side: str) -> Function:
    code = Function(side, 2)
    (tensors, room), library = code.parameters, code.library()
    with code.provided(tensors, "ne", 0), library.each(side, Port) as (at, port), code.provided(at, "ult", room):
        tensor = code.at(tensors, code.times(at, abi.TENSOR_WORDS))
        code.c_call("memset", tensor, 0, 8 * abi.TENSOR_WORDS)
        set_shape(code, tensor, port, code.at(port.pointer("shape"), 1))
        code.set_word(tensor, abi.BYTES, port.word("size"))
    code.give(library.length(side))
    return code


def require_all(code: Function, side: str, tensors: Reg, count: Reg) -> None:
    expected = code.library().length(side)
    code.require(count, "eq", expected, Status.BAD_ARGUMENT, f"The model has %lld {side}, not %llu.", expected, count)
    with code.provided(count, "ne", 0):
        code.require_pointer(tensors, f"The array of {side}")


def bind_shapes(code: Function, inputs: Reg, frame: Reg) -> None:
    """Fill the inputs' slots, but for their addresses."""
    with each_tensor(code, "inputs", inputs, frame) as (port, tensor, slots):
        name, rank, given = port.pointer("name"), port.length("shape"), code.word(tensor, abi.RANK)
        wrong = "The input '%s' must have the dtype %s.", name, port.pointer("dtype_name")
        code.require(code.word(tensor, abi.DTYPE), "eq", port.word("dtype"), Status.BAD_ARGUMENT, *wrong)
        code.require(
            given, "eq", rank, Status.BAD_SHAPE, "The input '%s' must have %lld axes, not %lld.", name, rank, given
        )
        with code.loop(0, rank, [port.word("item_bytes")]) as axes:
            size = code.word(code.at(tensor, abi.SHAPE), axes.counter)
            code.require(size, "sge", 0, Status.BAD_SHAPE, "The input '%s' has the size %lld.", name, size)
            code.set_word(code.at(slots, AXES), axes.counter, size)
            axes.carried = [code.saturating_product(axes.carried[0], size)]
        code.set_word(slots, SIZE, axes.carried[0])
        with code.provided(port.word("is_number"), "ne", 0):
            _bind_memory(code, "input", port, tensor, slots)
            code.set_word(slots, NUMBER, code.word(code.word(slots, ADDRESS)))


def bind_memory(code: Function, inputs: Reg, outputs: Reg, frame: Reg) -> None:
    """Once every size is known. Kernels rely on what they write being apart from everything else."""
    sides = {"inputs": inputs, "outputs": outputs}
    for side, tensors in sides.items():
        with each_tensor(code, side, tensors, frame) as parts:
            _bind_memory(code, side.removesuffix("s"), *parts)
    for side, tensors in sides.items():
        with (
            each_tensor(code, side, tensors, frame) as (port, _, slots),
            code.provided(port.word("is_written"), "ne", 0),
        ):
            for other_side, others in sides.items():
                with each_tensor(code, other_side, others, frame) as (other, _, other_slots):
                    starts = [code.word(x, ADDRESS) for x in (slots, other_slots)]
                    ends = [
                        code.add(start, code.word(x, SIZE))
                        for start, x in zip(starts, (slots, other_slots), strict=True)
                    ]
                    with code.provided(code.intrinsic("umax", *starts), "ult", code.intrinsic("umin", *ends)):
                        message = "'%s' is written, and its memory overlaps that of '%s'."
                        names = port.pointer("name"), other.pointer("name")
                        code.require(slots, "eq", other_slots, Status.BAD_ARGUMENT, message, *names)


def _bind_memory(code: Function, role: str, port: Record, tensor: Reg, slots: Reg) -> None:
    data, given, needed = code.word(tensor, abi.DATA), code.word(tensor, abi.BYTES), code.word(slots, SIZE)
    name, item, bad = port.pointer("name"), port.word("item_bytes"), Status.BAD_ARGUMENT
    with code.provided(needed, "ne", 0):
        code.require(data, "ne", 0, bad, f"The data of the {role} '%s' is a null pointer.", name)
        code.require(given, "uge", needed, bad, f"The {role} '%s' has %llu bytes, and needs %lld.", name, given, needed)
        misaligned = f"The data of the {role} '%s' is not aligned to %lld bytes."
        code.require(code.binary("and", data, code.add(item, -1)), "eq", 0, bad, misaligned, name, item)
    code.set_word(slots, ADDRESS, data)


def _report_shapes() -> Function:
    """`report_shapes(inputs, frame)` is the error of a call whose shapes no variant takes."""
    code = Function("report_shapes", 2)
    inputs, frame = code.parameters
    code.report("The model was not exported for")
    with each_tensor(code, "inputs", inputs, frame) as (port, _, slots), code.block() as done:
        with code.provided(port.word("is_number"), "ne", 0):
            code.report(" %s=%lld", port.pointer("name"), code.word(slots, NUMBER), more=True)
            code.jump(done)
        code.report(" %s[", port.pointer("name"), more=True)
        with code.loop(0, port.length("shape")) as axes:
            form = code.select(code.compare("eq", axes.counter, 0), code.text("%lld"), code.text(", %lld"))
            code.report(form, code.word(code.at(slots, AXES), axes.counter), more=True)
        code.report("]", more=True)
    code.report(". It takes %s.", code.library().pointer("shapes"), more=True)
    code.give(int(Status.BAD_SHAPE))
    return code
