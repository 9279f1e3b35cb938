"""`run`, as `ir.bytecode` describes it. It knows nothing of CPython or PyTorch."""

from collections.abc import Callable
from functools import partial

from firesteel.cpu.code import Reg, constant
from firesteel.cpu.entry.arithmetic import ARITHMETIC
from firesteel.cpu.entry.flow import Flow, Word
from firesteel.cpu.entry.instruction import Instruction
from firesteel.cpu.entry.launches import deadline_of, each_launch, when_past
from firesteel.cpu.entry.worker import launch_on_threads
from firesteel.ir import bytecode
from firesteel.ir.bytecode import Op

RUN = Reg("@run", "ptr")


def emit_run() -> Flow:
    code = Flow("run", ["ptr", "ptr", "i64"], "i64")
    instructions, slots, skipped = code.parameters

    def start(case: Callable[[Instruction], Word], address: Reg) -> Word:
        return case(Instruction(code, address, slots, ""))

    cases: dict[int, Callable[[Instruction], Word]] = {Op.LAUNCH: partial(_launch, skipped), Op.RETURN: _return}
    code.interpret(instructions, {op: partial(start, case) for op, case in (ARITHMETIC | cases).items()})
    return code


def _return(x: Instruction) -> Word:
    x.code.leave(constant(bytecode.DONE))
    return 0


def _launch(skipped: Reg, x: Instruction) -> Word:
    code, deadline = x.code, deadline_of(x)
    several = code.compare("sgt", code.word(x.slots, bytecode.THREADS), 1)
    with code.when(several), code.when(code.compare("ne", x.get(bytecode.THREADED), 0)):
        launch_on_threads(x, skipped, deadline)
    stamps = code.word(x.slots, bytecode.STAMPS)
    with each_launch(x, skipped) as launch:
        with launch.stamped(stamps):
            launch.set_arguments()
            launch.call(0, launch.record.get(bytecode.TASKS))
        with code.when(launch.has_failed()):
            code.leave(constant(bytecode.FAILED))
        with when_past(code, deadline):
            code.leave(launch.number)
    return _return(x)
