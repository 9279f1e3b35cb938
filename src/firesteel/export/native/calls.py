"""A call: take a frame, try the variants in order, and give the frame back."""

from collections.abc import Iterator
from contextlib import contextmanager

from firesteel.cpu.code import Reg
from firesteel.export import abi
from firesteel.export.abi import Status
from firesteel.export.description import ARENA_NEEDED, AXES, MARGIN, MOST_DETAILS, SIZE, Check, Variant
from firesteel.export.native import frames, models, ports
from firesteel.export.native.function import Function, Record
from firesteel.ir import bytecode


def emit() -> list[Function]:
    return [_find_shapes(), _answer(), _in_a_frame("output_shapes", "find_shapes"), _in_a_frame("run", "answer", True)]


def _in_a_frame(name: str, work: str, writes_state: bool = False) -> Function:
    """`name(model, inputs, count, outputs, count)` gives what `work(model, frame, inputs, outputs)` does."""
    code = Function(name, 5)
    model, inputs, input_count, outputs, output_count = code.parameters
    models.require_model(code, model)
    ports.require_all(code, "inputs", inputs, input_count)
    ports.require_all(code, "outputs", outputs, output_count)

    def with_mutex(function: str) -> None:
        if writes_state:
            with code.provided(code.library().word("state_bytes"), "ne", 0):
                code.c_call(function, code.at(model, models.MUTEX))

    with_mutex("pthread_mutex_lock")
    with code.provided(frame := code.own_call("take_frame", model), "eq", 0):
        with_mutex("pthread_mutex_unlock")
        code.fail(Status.OUT_OF_MEMORY, "There is no memory for a call.")
    status = code.own_call(work, model, frame, inputs, outputs)
    frames.give_back(code, frame)
    with_mutex("pthread_mutex_unlock")
    code.give(status)
    return code


@contextmanager
def _each_match(code: Function) -> Iterator[tuple[Record, Reg]]:
    """A loop over the variants that take the call's shapes, with how many have before. If none does, it returns."""
    (model, frame, inputs, _), matches = code.parameters, code.local(0)
    ports.bind_shapes(code, inputs, frame)
    with models.build_of(code, model).each("variants", Variant) as (_, variant):
        frames.run(code, variant.pointer("sizing"), frame)
        with code.provided(code.word(frame, MARGIN), "sge", 0):
            yield variant, code.add(matches.add(1), -1)
    with code.provided(matches.get(), "eq", 0):
        code.give(code.own_call("report_shapes", inputs, frame))


def _find_shapes() -> Function:
    """Values may decide between variants, so an output gets the most bytes that any of them needs."""
    code = Function("find_shapes", 4)
    _, frame, _, outputs = code.parameters
    with _each_match(code) as (_, earlier), ports.each_tensor(code, "outputs", outputs, frame) as (port, tensor, slots):
        with code.provided(earlier, "eq", 0):
            ports.set_shape(code, tensor, port, code.at(slots, AXES))
            code.set_word(tensor, abi.BYTES, 0)
        code.set_word(tensor, abi.BYTES, code.intrinsic("smax", code.word(tensor, abi.BYTES), code.word(slots, SIZE)))
    code.give()
    return code


def _answer() -> Function:
    code = Function("answer", 4)
    _, frame, inputs, outputs = code.parameters
    with _each_match(code) as (variant, _), code.block() as missed:
        ports.bind_memory(code, inputs, outputs, frame)
        with code.provided(code.word(frame, ARENA_NEEDED), "sgt", code.word(frame, bytecode.ARENA_BYTES)):
            code.pass_on(code.own_call("grow_arena", frame))
        outcome = frames.run(code, variant.pointer("launching"), frame)
        with code.provided(outcome, "ne", bytecode.DONE), variant.each("checks", Check) as (_, check):  # noqa: SIM117
            with code.provided(code.word(frame, check.word("status")), "ne", 0):
                code.jump_if(code.compare("ne", check.word("is_branch"), 0), missed)
                details = [code.word(frame, check.item("details", at)) for at in range(MOST_DETAILS)]
                code.fail(Status.BAD_VALUE, check.pointer("message"), *details)
        with ports.each_tensor(code, "outputs", outputs, frame) as (port, tensor, slots):
            ports.set_shape(code, tensor, port, code.at(slots, AXES))
        code.give()
    code.fail(Status.BAD_VALUE, "A branch on a tensor's value goes a way that was not exported.")
    return code
