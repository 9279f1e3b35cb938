"""What capture needs to know about an operator, read once from its schema and tags."""

from functools import cache
from typing import Any

import torch

from firesteel.ir.quantized import DEQUANTIZE_COLUMNS
from firesteel.ops.registry import Rule, find_rule
from firesteel.pytorch import torch_private
from firesteel.pytorch.composites import parts_of

# In training these update their running statistics, though their schemas do not say so.
_STATISTICS_WRITERS = frozenset(
    {"aten.batch_norm", "aten.native_batch_norm", "aten.instance_norm", "aten.batch_norm_update_stats"}
    | {"aten.cudnn_batch_norm", "aten.batch_norm_gather_stats", "aten.batch_norm_gather_stats_with_counts"}
)
_NESTS = (tuple, list)


class Operator:
    def __init__(self, overload: Any) -> None:
        schema, tags = torch_private.schema_of(overload), overload.tags
        self.overload = overload
        self.family: str = schema.name.replace("::", ".")
        self.name = f"{self.family}.{schema.overload_name or 'default'}"
        self.builtin = self.family.startswith("aten.") or self.name == DEQUANTIZE_COLUMNS
        arguments = schema.arguments
        self.types: dict[str, str] = {argument.name: str(argument.real_type) for argument in arguments}
        self.names = tuple(self.types)
        self.writes = tuple(x.name for x in arguments if x.alias_info is not None and x.alias_info.is_write)
        self.outs = tuple(x.name for x in arguments if x.is_out)
        self.return_types = tuple(str(x.type) for x in schema.returns)
        # For each result, the argument that it is, if the operator returns what it wrote.
        self.returned = tuple(_written_argument(x, arguments) for x in schema.returns)
        self.is_view = any(x.alias_info is not None and not x.alias_info.is_write for x in schema.returns)
        self.composite = torch_private.has_kernel(overload, "CompositeImplicitAutograd")
        self.parts = parts_of(overload)
        self.changes_layout = torch.Tag.inplace_view in tags
        self.pointwise = torch.Tag.pointwise in tags
        self.random = torch.Tag.nondeterministic_seeded in tags
        self.data_shaped = torch.Tag.dynamic_output_shape in tags
        # It is called for what it does outside tensors, such as printing.
        self.effect = not (self.return_types or self.writes or self.family in torch_private.CONTROL_OPERATORS)

    def rule(self) -> Rule | None:
        """The rule of the functional form."""
        if not self.writes or self.writes == ("running_mean", "running_var"):
            return find_rule(self.name)
        if self.writes != self.names[:1] or self.outs:
            return None
        functional = functional_form(self)
        return (functional and find_rule(functional.name)) or find_rule(self.name)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.names, args, strict=False)) | kwargs

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The operands that this call writes."""
        if not self.writes and self.family not in _STATISTICS_WRITERS:
            return []
        given, names = self.bind(args, kwargs), self.writes
        if not names and given.get("training", given.get("use_input_stats", True)):
            names = ("running_mean", "running_var")
        return [x for x in leaves(tuple(given.get(name) for name in names)) if x is not None]


def _written_argument(result: Any, arguments: list[Any]) -> str | None:
    if result.alias_info is None or not result.alias_info.is_write:
        return None
    same = (x.name for x in arguments if x.alias_info and x.alias_info.before_set == result.alias_info.before_set)
    return next(same, None)


@cache
def describe(overload: Any) -> Operator:
    return Operator(overload)


@cache
def functional_form(operator: Operator) -> Operator | None:
    """The overload that takes the same arguments as an in-place or `out=` one, and returns a new tensor."""
    if not operator.builtin:
        return None
    name = operator.family.removeprefix("aten.")
    if not operator.outs:
        name = "__" + name[3:] if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(torch.ops.aten, name, None)
    wanted = [kind for argument, kind in operator.types.items() if argument not in operator.outs]
    for overload in packet.overloads() if packet else ():
        schema = torch_private.schema_of(getattr(packet, overload))
        if not schema.is_mutable and [str(x.real_type) for x in schema.arguments] == wanted:
            return describe(getattr(packet, overload))
    return None


def leaves(tree: Any) -> list[Any]:
    """The contents of nested tuples and lists, in order."""
    if type(tree) not in _NESTS:
        return [tree]
    found = []
    for part in tree:
        if type(part) in _NESTS:
            found += leaves(part)
        else:
            found.append(part)
    return found


def map_leaves(change: Any, tree: Any) -> Any:
    """`tree` with each leaf changed, and tuples for its lists."""
    if type(tree) not in _NESTS:
        return change(tree)
    return tuple([map_leaves(change, part) if type(part) in _NESTS else change(part) for part in tree])
