"""The instructions that work out sizes, which the entry point and `run` both know."""

from collections.abc import Callable
from functools import partial

from firesteel.cpu.code import Reg
from firesteel.cpu.entry.flow import Flow, Word
from firesteel.cpu.entry.instruction import Instruction
from firesteel.ir.bytecode import Op


def _arithmetic(operation: Callable[[Flow, Reg, Reg], Reg], x: Instruction) -> Word:
    x.put(1, operation(x.code, x.get(2), x.get(3)))
    return 4


def _floor_divide(code: Flow, a: Reg, b: Reg) -> Reg:
    b = code.intrinsic("smax", b, 1)
    return code.add(code.binary("sdiv", a, b), code.binary("ashr", code.binary("srem", a, b), 63))


ARITHMETIC: dict[int, Callable[[Instruction], Word]] = {
    Op.ADD: partial(_arithmetic, lambda code, a, b: code.intrinsic("sadd.sat", a, b)),
    Op.MULTIPLY: partial(_arithmetic, Flow.saturating_product),
    Op.DIVIDE: partial(_arithmetic, _floor_divide),
    Op.LEAST: partial(_arithmetic, lambda code, a, b: code.intrinsic("smin", a, b)),
    Op.MOST: partial(_arithmetic, lambda code, a, b: code.intrinsic("smax", a, b)),
}
