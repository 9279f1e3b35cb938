"""The operations of guards and effects as direct calls of C functions, where the class of their object is known."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from firesteel.ir import access
from firesteel.ir.signature import Known, Pattern, Plain, Same

# Each of these calls that method of the object's native base, with the same operands.
_METHODS: dict[Any, str] = {
    access.item_at: "__getitem__",
    access.length_of: "__len__",
    access.has_member: "__contains__",
    access.extend: "extend",
}
# So do these, while the value that they read or write is not `ABSENT`.
_IF_PRESENT: dict[Any, str] = {
    access.field_of: "__getattribute__",
    access.set_item: "__setitem__",
    access.set_field: "__setattr__",
}


def direct(
    operation: Callable[..., Any], operands: Sequence[Pattern], kinds: Mapping[int, type], found: Pattern | None = None
) -> tuple[Callable[..., Any], Sequence[Pattern]]:
    """A function and operands that do the same. `kinds` has the registers' classes, and `found` a guard's pattern."""
    holder = operands[0] if operands else None
    kind = kinds.get(holder.register) if type(holder) is Known else type(holder.value) if type(holder) is Same else None
    if kind is None:
        return operation, operands
    base, value = access.native_base(kind), found or operands[-1]
    if operation is access.attributes_of and not issubclass(kind, type):
        return base.__getattribute__, (*operands, Plain("__dict__"))
    if operation is access.items_of and kind is base:
        return tuple, operands
    is_absent = type(value) in (Same, Plain) and value.value is access.ABSENT  # type: ignore[union-attr]
    name = _METHODS.get(operation) or (None if is_absent else _IF_PRESENT.get(operation))
    return getattr(base, name, operation) if name else operation, operands
