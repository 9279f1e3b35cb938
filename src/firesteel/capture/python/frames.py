"""The operands of the instruction that a frame is about to run. CPython shows them to no Python code."""

import ctypes
import dis
import sys
from collections.abc import Callable
from functools import cache, lru_cache
from types import CodeType, FrameType
from typing import Any

from firesteel.ir.access import ADDRESS_SPACE

NULL = object()  # an empty slot

# In words: where a frame object points to its data, and there the function, the stack's top and the first variable.
_DATA = 3
_FUNCTION = 0 if sys.version_info < (3, 12) else 2
_TOP = 8
_TAGGED = sys.version_info >= (3, 14)  # the top is then an address, and a reference's low bits are flags
_VARIABLES = 10 if _TAGGED else 9
_COUNTS_TOP = sys.version_info < (3, 12)
_KEEPS_TOP = _TAGGED or _COUNTS_TOP  # otherwise it is in a register, and is worked out from the code
_LAST_OF_BLOCK = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")

_words, _counts = ADDRESS_SPACE.cast("q"), ADDRESS_SPACE.cast("i")
_objects: Any = (ctypes.py_object * (1 << 56)).from_address(0)


def _api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_keep, _drop = _api("Py_IncRef", None, ctypes.py_object), _api("Py_DecRef", None, ctypes.c_void_p)
thread_state = _api("PyThreadState_Get", ctypes.c_void_p)
# Unlike `sys.settrace`, these are cheap in every version, and they nest.
suspend_tracing = _api("PyThreadState_EnterTracing", None, ctypes.c_void_p)
resume_tracing = _api("PyThreadState_LeaveTracing", None, ctypes.c_void_p)


def _read(index: int) -> Any:
    word = _words[index]
    if word & 3:  # a borrowed reference, or with both bits a small int
        return NULL if word == 1 or word & 2 else ctypes.cast(word - 1, ctypes.py_object).value
    return _objects[index] if word else NULL


@lru_cache(1024)
def slots_in_use(code: CodeType) -> dict[int, int]:
    """By each instruction's offset, how many variables and operands the frame holds before it."""
    bytecode = dis.Bytecode(code)
    instructions = list(bytecode)
    numbers = {x.offset: number for number, x in enumerate(instructions)}
    variables = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    pending = [(0, 0), *[(x.target, x.depth + x.lasti + 1) for x in bytecode.exception_entries]]  # type: ignore[attr-defined]
    used: dict[int, int] = {}
    while pending:
        offset, depth = pending.pop()
        for x in instructions[numbers[offset] :]:
            if x.offset in used:
                break
            used[x.offset] = variables + depth
            if x.opcode in dis.hasjrel:
                pending.append((x.argval, depth + dis.stack_effect(x.opcode, x.arg, jump=True)))
            if x.opname.startswith(_LAST_OF_BLOCK):
                break
            depth += 1 if x.opname == "RETURN_GENERATOR" else dis.stack_effect(x.opcode, x.arg, jump=False)
    return used


class Stack:
    """It is valid inside a trace function, from one call or resumption of the frame to its next return or yield."""

    __slots__ = ("_data", "_used", "frame")

    def __init__(self, frame: FrameType) -> None:
        self.frame = frame
        self._data = _words[(id(frame) >> 3) + _DATA] >> 3
        self._used = None if _KEEPS_TOP else slots_in_use(frame.f_code)

    def _end(self) -> int:
        data = self._data
        if self._used is not None:
            return data + _VARIABLES + self._used[self.frame.f_lasti]
        return _words[data + _TOP] >> 3 if _TAGGED else data + _VARIABLES + _counts[2 * (data + _TOP)]

    def function(self) -> Any:
        return _read(self._data + _FUNCTION)

    def variable(self, number: int) -> Any:
        """A local variable, or the cell of one that is shared."""
        return _read(self._data + _VARIABLES + number)

    def peek(self, depth: int = 1) -> Any:
        data = self._data  # Python 3.11's `_end` is written out, as half of all instructions come here
        index = (data + _VARIABLES + _counts[2 * (data + _TOP)] if _COUNTS_TOP else self._end()) - depth
        return _objects[index] if not _TAGGED and _words[index] else _read(index)

    def top(self, count: int) -> list[Any]:
        end = self._end()
        if _TAGGED or not all(_words[end - count : end]):
            return [*map(_read, range(end - count, end))]
        return _objects[end - count : end]

    def replace(self, depth: int, value: Any) -> None:
        index = self._end() - depth
        old = _words[index]
        _keep(value)
        _words[index] = id(value)
        if not old & 1:  # otherwise it was borrowed
            _drop(old)


def start_tracing(function: Callable[..., Any] | None) -> None:
    sys._getframe().f_trace_opcodes = True  # Python 3.12 reports no instruction unless some frame has asked before
    sys.settrace(function)


@cache
def is_readable() -> bool:
    """Whether frames lie in memory as this module assumes. It compares addresses, and follows none of them."""
    marker: list[Any] = [None]
    sightings = []

    def sample(x: Any) -> Any:
        return x[0]

    def look(frame: FrameType, event: str, _: Any) -> Any:
        if frame.f_code is sample.__code__:
            frame.f_trace, frame.f_trace_opcodes = look, True
            stack = Stack(frame)
            first = stack._data + _VARIABLES
            if event == "opcode" and (end := stack._end()) == first + 3:
                words = [_words[at] & ~3 for at in (stack._data + _FUNCTION, first, end - 2, end - 1)]
                sightings.append(words == [id(sample), id(marker), id(marker), id(0)])
            return look
        return None

    previous = sys.gettrace()
    start_tracing(look)
    try:
        sample(marker)
    finally:
        sys.settrace(previous)
    return any(sightings)
