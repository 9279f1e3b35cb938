"""Whether the program would catch an error that an operator raises only for some data."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from firesteel.capture.origin import is_users

Name = tuple[str, ...]  # a variable, and the attributes that lead from it to a class


def surrounding(frame: FrameType | None, root: FrameType | None) -> Iterator[Any]:
    """For each handler of the user's that is in force: the classes that it catches, or () for `finally` and `with`."""
    while frame is not None and frame is not root:
        if frame.f_code.co_exceptiontable and is_users(frame):
            for names in _handlers(frame.f_code, frame.f_lasti):
                yield tuple([_resolved(frame, name) for name in names])
        frame = frame.f_back


def catches(classes: Any, error: type) -> bool:
    """`error` may turn out to be any of its subclasses."""
    if isinstance(classes, tuple):
        return any(catches(part, error) for part in classes)
    return not isinstance(classes, type) or issubclass(error, classes) or issubclass(classes, error)


def _resolved(frame: FrameType, name: Name) -> Any:
    """None if it cannot be told."""
    value = frame.f_globals.get(name[0], frame.f_builtins.get(name[0])) if name else None
    for attribute in name[1:]:
        value = getattr(value, attribute, None)
    return value


@lru_cache(256)
def _handlers(code: CodeType, offset: int) -> list[list[Name]]:
    bytecode = dis.Bytecode(code)
    instructions, handlers = list(bytecode), []
    entries = bytecode.exception_entries  # type: ignore[attr-defined]
    while entry := next((x for x in entries if x.start <= offset < x.end), None):
        offset = entry.target
        body = [x for x in instructions if x.offset >= offset]
        if body[0].opname == "PUSH_EXC_INFO":  # the others only tidy up, and pass the error on
            handlers.append(_clauses(body[1:]))
    return handlers


def _clauses(body: list[dis.Instruction]) -> list[Name]:
    names: list[Name] = []
    pending: list[Name] = []
    skip_to = 0
    for at, x in enumerate(body):
        if x.offset < skip_to or x.opname in ("NOP", "BUILD_TUPLE", "EXTENDED_ARG"):
            continue
        if x.opname == "POP_TOP" and not pending:  # a bare `except`
            return [*names, ()]
        if x.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            pending.append((x.argval,))
        elif x.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            pending.append(())
        elif x.opname == "LOAD_ATTR" and pending:
            pending[-1] = pending[-1] and (*pending[-1], x.argval)
        elif x.opname == "CHECK_EXC_MATCH":
            names, pending = names + pending, []
            skip_to = next(y.argval for y in body[at:] if "JUMP" in y.opname)
        else:
            break
    return names
