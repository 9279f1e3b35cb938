"""Whether a custom `autograd.Function` will do in `backward()` what it did in the call.

This goes by the names in its code. The guards cannot tell, since they skip what the program has read before.
"""

import dis
import sys
import types
from collections.abc import Iterable
from typing import Any

from firesteel.capture.python import values
from firesteel.ir import access

_STATELESS = frozenset({"torch", "numpy", "math", "builtins"})
_ENTRIES = frozenset({"forward", "setup_context", "__init__", "__call__"})  # methods that run without being named


def reads_state(function: type) -> bool:
    """Whether its forward can reach anything but code, other than through its arguments."""
    waiting: list[tuple[Any, frozenset[str]]] = [(function, _ENTRIES)]  # each with the attributes that may be read
    seen = set()
    while waiting:
        x, names = waiting.pop()
        if (id(x), names) in seen:
            continue
        seen.add((id(x), names))
        parts: Iterable[Any] = ()
        if isinstance(x, staticmethod | classmethod):
            parts = [x.__func__]
        elif isinstance(x, types.BuiltinFunctionType):
            parts = [] if x.__self__ is None else [x.__self__]
        elif isinstance(x, types.FunctionType):
            parts = _attributes([x], names | {"__wrapped__"})
            if not _is_stateless(x.__globals__.get("__name__", "")):
                names, reached = _used_by(x)
                parts = [*parts, *reached]
        elif isinstance(x, types.ModuleType):
            parts = () if _is_stateless(x.__name__) else _attributes([x], names)
        elif isinstance(x, type):
            parts = _attributes([base for base in x.__mro__ if not _is_stateless(base.__module__)], names)
        elif type(x).__module__ != "torch._ops":
            return True
        waiting += [(part, names) for part in parts]
    return False


def _is_stateless(module: str) -> bool:
    return module.partition(".")[0] in _STATELESS


def _attributes(owners: Iterable[Any], names: frozenset[str]) -> list[Any]:
    return [table[name] for table in map(vars, owners) for name in names if name in table]


def _used_by(function: types.FunctionType) -> tuple[frozenset[str], list[Any]]:
    """The names that it uses, and the objects that it starts from."""
    codes = [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    tables: dict[str, dict[str, Any]] = {"LOAD_GLOBAL": function.__globals__, "IMPORT_NAME": sys.modules}
    instructions = [x for code in codes for x in dis.get_instructions(code) if x.opname in tables]
    roots = [tables[x.opname][x.argval] for x in instructions if x.argval in tables[x.opname]]
    roots += [access.field_of(cell, "cell_contents") for cell in function.__closure__ or ()]
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    return _ENTRIES.union(*[code.co_names for code in codes]), roots + [x for x in defaults if not values.is_value(x)]
