"""The entry point itself: take a frame, run the program, give the frame back."""

from collections.abc import Callable
from functools import partial

from firesteel.cpu.code import Reg, constant
from firesteel.cpu.entry import guards
from firesteel.cpu.entry.arithmetic import ARITHMETIC
from firesteel.cpu.entry.flow import Flow, Word
from firesteel.cpu.entry.instruction import Instruction
from firesteel.cpu.entry.run import RUN
from firesteel.ir import bytecode
from firesteel.ir.bytecode import ITEMS_WORD, Op

_NANOSECONDS_BETWEEN_PAUSES = 100_000_000


def emit_interpreter() -> Flow:
    code = Flow("entry", ["ptr", "ptr", "i64", "ptr"], "i64")
    owner, *call = code.parameters
    result, finished = code.allocate("i64", 1), code.new_label()
    program = code.address(code.word(_member(code, owner, bytecode.PROGRAM), ITEMS_WORD))
    code.c_call("Py_NewRef", owner)  # another thread may drop the variant while it runs
    slots = _take_frame(code, owner, program)
    for slot, value in zip((bytecode.ARGS, bytecode.ARG_COUNT, bytecode.KEYWORDS), call, strict=True):
        code.set_word(slots, slot, value)
    code.set_word(result, 0, 0)

    def leave(x: Instruction) -> Word:
        code.set_word(result, 0, code.c_call("Py_NewRef", x.get(1)))
        code.jump(finished)
        return 0

    def start(case: Callable[[Instruction], Word], address: Reg) -> Word:
        return case(Instruction(code, address, slots, finished))

    cases: dict[int, Callable[[Instruction], Word]] = {**_CASES, Op.RETURN: leave, Op.RUN: partial(_run, program)}
    code.interpret(code.at(program, bytecode.FIRST_INSTRUCTION), {op: partial(start, f) for op, f in cases.items()})
    code.place(finished)
    _return_frame(code, program, slots)

    answer = code.word(result)
    with code.when(code.compare("ne", answer, 0)):
        _leave(code, owner, answer)
    with code.when(code.compare("ne", code.c_call("PyErr_Occurred"), 0)):
        _leave(code, owner, constant(0))
    on_miss = code.c_call("Py_NewRef", _member(code, owner, bytecode.ON_MISS))  # it may replace itself
    answer = code.c_call("PyObject_Vectorcall", on_miss, *call)
    code.c_call("Py_DecRef", on_miss)
    _leave(code, owner, answer)
    return code


def _leave(code: Flow, owner: Reg, answer: Reg) -> None:
    code.c_call("Py_DecRef", owner)
    code.leave(answer)


def _member(code: Flow, owner: Reg, position: int) -> Reg:
    return code.word(code.word(owner, ITEMS_WORD), position)


def _take_frame(code: Flow, owner: Reg, program: Reg) -> Reg:
    """The GIL guards the list of idle frames. Python makes a new one, as an array that it keeps."""
    with code.when(code.compare("eq", code.word(program, bytecode.IDLE_FRAME), 0)):
        made = code.c_call("PyObject_Vectorcall", _member(code, owner, bytecode.NEW_FRAME), 0, 0, 0)
        with code.when(code.compare("eq", made, 0)):
            _leave(code, owner, constant(0))
        fresh = code.word(made, ITEMS_WORD)
        code.c_call("Py_DecRef", made)
        _make_idle(code, program, fresh)
    slots = code.address(code.word(program, bytecode.IDLE_FRAME))
    code.set_word(program, bytecode.IDLE_FRAME, code.word(slots, bytecode.NEXT_FRAME))
    return slots


def _make_idle(code: Flow, program: Reg, slots: Reg) -> None:
    code.set_word(slots, bytecode.NEXT_FRAME, code.word(program, bytecode.IDLE_FRAME))
    code.set_word(program, bytecode.IDLE_FRAME, slots)


def _return_frame(code: Flow, program: Reg, slots: Reg) -> None:
    listed = Instruction(code, code.at(program, code.word(program, bytecode.OWNED)), slots, "")
    with listed.each(0) as (_, owned):
        _drop(owned, 0)
    _make_idle(code, program, slots)


def _drop(x: Instruction, operand: int = 1) -> Word:
    slot = x.slot(operand)
    held = x.code.word(slot)
    with x.code.when(x.code.compare("ne", held, 0)):  # most are for the rare ways through a program
        x.code.set_word(slot, 0, 0)
        x.code.c_call("Py_DecRef", held)
    return 2


def _run(program: Reg, x: Instruction) -> Word:
    """Be the host of `run`. Python answers signals whenever that pauses."""
    code, launches, releases = x.code, x.moved(3), x.code.compare("ne", x.get(2), 0)
    code.set_word(x.slots, bytecode.STAMPS, code.word(program, bytecode.CLOCK))
    code.set_word(x.slots, bytecode.TIME_SLICE, code.select(releases, constant(_NANOSECONDS_BETWEEN_PAUSES), -1))
    code.set_word(x.slots, bytecode.THREADS, 1)
    wanted = code.compare("ne", launches.get(bytecode.THREADED), 0)
    with code.when(wanted), code.when(code.compare("ne", code.word(code.imported("threads_usable")), 0)):
        code.c_call("torch_get_num_threads", code.at(x.slots, bytecode.THREADS))  # which writes the low half
    skipped, thread = code.local(0), code.local(0)
    with code.forever() as ended:
        with code.when(releases):
            thread.set(code.c_call("PyEval_SaveThread"))
        skipped.set(outcome := code.call(RUN, "i64", launches.address, x.slots, skipped.get()))
        with code.when(releases):
            code.c_call("PyEval_RestoreThread", thread.get())
        code.jump_if(code.compare("sle", outcome, bytecode.DONE), ended)  # the program looks at its checks next
        x.fail_if("ne", code.binary("and", code.c_call("PyErr_CheckSignals"), 1), 0)
    return x.literal(1)


def _load(x: Instruction) -> Word:
    x.put(1, x.code.word(x.code.add(x.get(2), x.literal(3))))
    return 4


def _require(x: Instruction) -> Word:
    x.fail_if("ne", x.get(1), x.get(2))
    return 3


def _jump(x: Instruction) -> Word:
    return x.code.select(x.code.compare("eq", x.get(1), x.get(2)), x.literal(3), x.literal(4))


def _native(x: Instruction) -> Word:
    returned = x.code.call(x.code.address(x.literal(2)), "i64", x.get(3), x.get(4), x.get(5))
    x.put(1, x.code.binary("and", returned, x.literal(6)))
    return 7


def _expect(x: Instruction) -> Word:
    code = x.code
    with x.each(1, 4) as (_, row):
        returned = code.call(code.address(row.literal(0)), "i64", row.literal(1))
        x.fail_if("ne", code.binary("and", returned, row.literal(2)), row.literal(3))
    return x.end_of(1, 4)


def _keep(x: Instruction, made: Reg) -> None:
    x.put(1, made)
    x.fail_if("eq", made, 0)


def _apply(x: Instruction, asking: bool = False) -> Word:
    code = x.code
    with code.scratch(x.literal(5)) as arguments:
        with x.each(5) as (at, argument):
            code.set_word(arguments, at, argument.get(0))
        made = code.c_call("PyObject_Vectorcall", x.get(2), arguments, x.literal(4), x.get(3))
    if asking:
        with code.when(code.compare("eq", made, 0)):
            ordinary = code.binary("and", code.c_call("PyErr_ExceptionMatches", code.setting("exception_type")), 1)
            with code.when(code.compare("ne", ordinary, 0)):
                code.c_call("PyErr_Clear")
    _keep(x, made)
    return x.end_of(5)


def _tuple(x: Instruction) -> Word:
    code = x.code
    made = code.c_call("PyTuple_New", x.literal(2))
    _keep(x, made)
    with x.each(2) as (at, item):
        code.set_word(code.field(made, "tuple_items"), at, code.c_call("Py_NewRef", item.get(0)))
    return x.end_of(2)


def _pin(x: Instruction) -> Word:
    code, done = x.code, x.code.new_label()
    with code.when(code.compare("eq", x.get(1), 0)):
        collecting = code.binary("and", code.c_call("PyGC_Disable"), 1)  # a finalizer would let other threads in
        x.put(1, made := code.c_call("PyTuple_New", x.literal(3)))
        with code.when(code.compare("ne", made, 0)), x.each(3) as (at, tensor):
            storage = code.word(code.field(code.word(code.field(tensor.get(0), "tensor_impl")), "impl_storage"))
            known, item = code.word(code.field(storage, "storage_object")), code.at(code.field(made, "tuple_items"), at)
            with code.when(code.compare("ne", known, 0)):
                code.set_word(item, 0, code.c_call("Py_NewRef", known))
            with code.when(code.compare("eq", known, 0)):
                code.set_word(item, 0, asked := code.c_call("PyObject_CallOneArg", x.literal(2), tensor.get(0)))
                code.jump_if(code.compare("eq", asked, 0), done)
        code.place(done)
        with code.when(code.compare("ne", collecting, 0)):
            code.c_call("PyGC_Enable")
        x.fail_if("ne", code.c_call("PyErr_Occurred"), 0)
    return x.end_of(3)


def _make_with(function: str, x: Instruction) -> Word:
    _keep(x, x.code.c_call(function, x.get(2)))
    return 3


_CASES: dict[int, Callable[[Instruction], Word]] = {
    **ARITHMETIC,
    Op.LOAD: _load,
    Op.REQUIRE: _require,
    Op.JUMP: _jump,
    Op.NATIVE: _native,
    Op.EXPECT: _expect,
    Op.APPLY: _apply,
    Op.ASK: partial(_apply, asking=True),
    Op.TUPLE: _tuple,
    Op.BOX: partial(_make_with, "PyLong_FromLongLong"),
    Op.HOLD: partial(_make_with, "Py_NewRef"),
    Op.PIN: _pin,
    Op.DROP: _drop,
    Op.TENSOR: guards.tensor,
    Op.WATCH: guards.watch,
    Op.APART: guards.apart,
    Op.FIND: guards.find,
    Op.BUMP: guards.bump,
}
