"""A model's frames, each with an arena: as many as there have been calls at one time. The list only grows."""

from firesteel.cpu.code import Reg, constant
from firesteel.cpu.entry.flow import Word
from firesteel.cpu.entry.run import RUN
from firesteel.export import description
from firesteel.export.abi import Status
from firesteel.export.description import ARENA_MAPPED, ARENA_MAPPING, ARENA_NEEDED, BUSY
from firesteel.export.native import errors, models, pool
from firesteel.export.native.function import WRITABLE, Function
from firesteel.ir import bytecode
from firesteel.ir.bytecode import HUGE_PAGE, SLACK

_MADV_HUGEPAGE = 14


def emit() -> list[Function]:
    return [_take_frame(), _grow_arena(), _free_frames()]


def run(code: Function, instructions: Reg, frame: Reg) -> Reg:
    return code.call(RUN, "i64", instructions, code.address(frame), constant(0))


def give_back(code: Function, frame: Reg) -> None:
    code.release(code.at(frame, BUSY))


def _take_frame() -> Function:
    """One that is idle, or a new one, or 0."""
    code = Function("take_frame", 1)
    (model,) = code.parameters
    head, build = code.at(model, models.FRAMES), models.build_of(code, model)
    known = code.local(code.atomic_load(head, "acquire"))
    with code.forever() as exhausted:
        code.jump_if(code.compare("eq", known.get(), 0), exhausted)
        with code.when(code.acquire(code.at(known.get(), BUSY), 0, 1)):
            code.give(known.get())
        known.set(code.word(known.get(), bytecode.NEXT_FRAME))
    with code.provided(frame := code.c_call("malloc", build.word("frame_bytes")), "eq", 0):
        code.give()
    code.c_call("memcpy", frame, build.pointer("frame"), build.word("frame_bytes"))
    slots: dict[int, Word] = {
        bytecode.FRAME: frame,
        bytecode.CODE: code.description(),
        bytecode.THREADS: code.word(model, models.POOL + pool.THREADS),
        bytecode.PARALLEL_FOR: code.own("parallel_for"),
        bytecode.STACK_KEY: errors.stack_key(code),
        bytecode.TIME_SLICE: -1,
        BUSY: 1,
        description.POOL: code.at(model, models.POOL),
        description.WEIGHTS: code.word(model, models.WEIGHTS),
    }
    for slot, value in slots.items():
        code.set_word(frame, slot, value)
    run(code, build.pointer("binding"), frame)
    with code.forever():
        code.set_word(frame, bytecode.NEXT_FRAME, first := code.atomic_load(head, "acquire"))
        with code.when(code.acquire(head, first, frame)):
            code.give(frame)
    return code


def _drop_arena(code: Function, frame: Reg) -> None:
    with code.provided(code.word(frame, ARENA_MAPPED), "ne", 0):
        code.c_call("munmap", code.word(frame, ARENA_MAPPING), code.word(frame, ARENA_MAPPED))


def _grow_arena() -> Function:
    """As `runtime.memory` does it: by half at least, and in huge pages if it is large."""
    code = Function("grow_arena", 1)
    (frame,) = code.parameters
    needed, old = code.word(frame, ARENA_NEEDED), code.word(frame, bytecode.ARENA_BYTES)
    size = code.intrinsic("smax", needed, code.add(old, code.binary("lshr", old, 1)))
    is_large = code.compare("sge", size, HUGE_PAGE // 2)
    length = code.intrinsic("sadd.sat", size, code.select(is_large, constant(SLACK + 2 * HUGE_PAGE), SLACK))
    mapped = code.map_memory(length, WRITABLE)
    code.require(mapped, "ne", -1, Status.OUT_OF_MEMORY, "There is no memory for a call that needs %lld bytes.", needed)
    _drop_arena(code, frame)
    with code.when(is_large):
        code.c_call("madvise", mapped, length, _MADV_HUGEPAGE)
    start = code.select(is_large, code.binary("and", code.add(mapped, HUGE_PAGE - 1), -HUGE_PAGE), mapped)
    slots = {ARENA_MAPPING: mapped, ARENA_MAPPED: length, bytecode.ARENA: start, bytecode.ARENA_BYTES: size}
    for slot, value in slots.items():
        code.set_word(frame, slot, value)
    code.give()
    return code


def _free_frames() -> Function:
    code = Function("free_frames", 1)
    following = code.local(code.parameters[0])
    with code.forever() as done:
        code.jump_if(code.compare("eq", frame := following.get(), 0), done)
        following.set(code.word(frame, bytecode.NEXT_FRAME))
        _drop_arena(code, frame)
        code.c_call("free", frame)
    code.give()
    return code
