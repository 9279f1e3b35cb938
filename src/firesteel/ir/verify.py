"""Decodes a job from someone else's JSON, and refuses whatever firesteel itself would not have written.

Parts of a job end up in LLVM text, so each string comes from a table or matches a pattern, and each number has an
exact type and a range. A node is checked before it is interned, since interning takes `1`, `1.0` and `True` as one.
"""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import is_dataclass
from functools import cache
from itertools import product
from math import inf
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

from firesteel.ir import dtypes
from firesteel.ir.dtypes import BF16, BOOL, BYTES, COMPUTABLE, F32, F64, FLOATS, HALVES, I32, I64, INTEGERS, U8
from firesteel.ir.image import Job
from firesteel.ir.index import Formula
from firesteel.ir.kernel import Kernel
from firesteel.ir.node import Node, free_in, intern, walk
from firesteel.ir.scalar import COMBINERS, FUNCTIONS, ROUNDINGS, Scalar
from firesteel.ir.schedule import Schedule
from firesteel.ir.target import DOTS, OPTIONAL_FEATURES, TARGETS, TUNINGS, Target

MOST_CHARACTERS = 1 << 20
MOST_NODES = 20_000
MOST_DEPTH = 1_000
MOST_ITEMS = 1_024  # in a list, or operands of a node
MOST_LOOPS = 64  # around a node

_WIDEST_RANGE = 1 << 512  # nested products would otherwise square their bounds without end
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,255}")
_FLOAT = re.compile(r"nan|-?(inf|[0-9]{1,20}(\.[0-9]{1,24})?(e[-+][0-9]{1,3})?)")
_SCHEDULE_RANGES: dict[str, Collection[Any]] = {  # these multiply the size of the code
    "lanes": range(1, 257),
    "rows": range(1, 1025),
    "vectors": range(1, 65),
    "winograd": range(7),
    "streams": range(1, 17),
    "unroll": range(1, 17),
    "instruction": DOTS,
}
_SETTING_RANGE = range(-1, 1 << 40)  # of any other number in a schedule or a target
_MACHINE_FIELDS = ("triple", "cpu", "vector_bytes", "registers")


class InvalidJob(ValueError):
    """The message says which part is wrong."""


def _is_integer(x: Any) -> bool:
    return type(x) is int and -(1 << 63) <= x < 1 << 63


def _is_index(x: Any) -> bool:
    return _is_integer(x) or isinstance(x, Formula)


def _is_scalar(x: Any, dtype: str) -> bool:
    return isinstance(x, Scalar) and x.dtype == dtype


def _is_loop(x: Any) -> bool:
    return isinstance(x, Formula) and x.op == "var"


def _is_literal(x: Any, dtype: str) -> bool:
    if dtype in FLOATS:
        return type(x) is str and _FLOAT.fullmatch(x) is not None
    return type(x) is int and dtypes.lowest(dtype) <= x <= dtypes.highest(dtype)


# Each kind of operand, as a test of the operand and the dtype of the node that holds it.
_KINDS: dict[str, Callable[[Any, str], bool]] = {
    "same": _is_scalar,
    "scalar": lambda x, _: isinstance(x, Scalar),
    "condition": lambda x, _: _is_scalar(x, BOOL),
    "int64": lambda x, _: _is_scalar(x, I64),
    "as_wide": lambda x, dtype: isinstance(x, Scalar) and BYTES[x.dtype] == BYTES[dtype],
    "literal": _is_literal,
    "integer": lambda x, _: _is_integer(x),
    "codes": lambda x, _: _is_scalar(x, U8) and x.op == "load",
    "scales": lambda x, _: _is_scalar(x, BF16) and x.op == "load",
    "count": lambda x, _: _is_integer(x) and x > 0,
    "bits": lambda x, _: type(x) is int and x in (4, 8),
    "flag": lambda x, _: type(x) is int and x in (0, 1),
    "index": lambda x, _: _is_index(x),
    "extent": lambda x, _: isinstance(x, Formula) or (_is_integer(x) and x >= 0),
    "divisor": lambda x, _: isinstance(x, Formula) or (_is_integer(x) and x > 0),
    "formula": lambda x, _: isinstance(x, Formula),
    "loop": lambda x, _: _is_loop(x),
    "name": lambda x, _: type(x) is str and _NAME.fullmatch(x) is not None,
    "combiner": lambda x, _: x in COMBINERS,
}


class _Form(NamedTuple):
    dtypes: Collection[str]
    operands: str
    repeated: str = ""  # the kinds that follow those, once or more


_INDEX, _REALS, _ARITHMETIC, _BITS = {"index"}, {F32, F64}, COMPUTABLE - HALVES, INTEGERS | {BOOL}
_COMPARISONS = ("lt", "le", "eq")
# `read` belongs to graphs, and `libm`, which names a C function, appears only once an emitter expands a function.
FORMS: dict[str, _Form] = {
    "var": _Form(_INDEX, "name extent"),
    "symbol": _Form(_INDEX, "name"),
    "sum": _Form(_INDEX, "integer", "formula integer"),
    "product": _Form(_INDEX, "formula", "formula"),
    "indirect": _Form(_INDEX, "int64 extent"),
    **dict.fromkeys(("floordiv", "mod"), _Form(_INDEX, "index divisor")),
    **dict.fromkeys(("least", "most"), _Form(_INDEX, "index index")),
    "const": _Form(_ARITHMETIC, "literal"),
    "index": _Form({I64}, "formula"),
    "nonnegative": _Form({BOOL}, "formula"),
    "load": _Form(COMPUTABLE, "integer index"),
    "cast": _Form(COMPUTABLE, "scalar"),
    "bitcast": _Form(COMPUTABLE, "as_wide"),
    **dict.fromkeys(("where", "guard"), _Form(COMPUTABLE, "condition same same")),
    **dict.fromkeys(_COMPARISONS, _Form({BOOL}, "scalar scalar")),
    **dict.fromkeys(("neg", "abs"), _Form(_ARITHMETIC, "same")),
    **dict.fromkeys((*COMBINERS, "sub", "div"), _Form(_ARITHMETIC, "same same")),
    **dict.fromkeys(("and", "or", "xor", "shl", "shr", "rem"), _Form(_BITS, "same same")),
    "not": _Form(_BITS, "same"),
    **dict.fromkeys((*ROUNDINGS, "sqrt"), _Form(_REALS, "same")),
    **{name: _Form(_REALS, "same " * count) for name, count in (FUNCTIONS | {"copysign": 2, "fma": 3}).items()},
    "dequantized": _Form({F32}, "codes scales bits count index index"),
    "reduce": _Form(COMPUTABLE, "combiner same", "loop"),
    "dot": _Form(_REALS | {I32}, "same same", "loop"),
    "attention": _Form(_REALS, "same same index same loop"),
    "scan": _Form(COMPUTABLE, "combiner same index loop"),
    "sort": _Form({I64}, "flag scalar index loop"),
}


def verified_job(text: str, algorithms: Collection[type[Schedule]]) -> Job:
    """`serial.loads(text)`, if that is a valid job for one of `algorithms`. Otherwise raises `InvalidJob`."""
    _require(len(text) <= MOST_CHARACTERS, f"it is longer than {MOST_CHARACTERS} characters")
    try:
        data = json.loads(text)
    except RecursionError:
        raise InvalidJob("its JSON is nested too deeply") from None
    except ValueError as error:
        raise InvalidJob(f"it is not JSON: {error}") from None
    _require(type(data) is list and len(data) == 2 and type(data[0]) is list, "it is not a table of nodes and a job")
    job: Job = _decoded(data[1], Job, _nodes(data[0]), "the job", algorithms)
    _check_target(job.target)
    _require((job.kernel is None) == (job.schedule is None), "a kernel and a schedule go together")
    if job.kernel is not None and job.schedule is not None:
        _check_kernel(job.kernel)
        _check_settings(job.schedule, _SCHEDULE_RANGES | {"vector_axis": range(-1, len(job.kernel.axes))})
    return job


def _require(holds: object, complaint: str) -> None:
    if not holds:
        raise InvalidJob(complaint)


def _nodes(table: list[Any]) -> list[Node]:
    _require(len(table) <= MOST_NODES, f"it has more than {MOST_NODES} nodes")
    nodes: list[Node] = []
    depths: dict[Node, int] = {}
    for number, row in enumerate(table):
        try:
            node = _node(row, nodes)
            depths[node] = 1 + max((depths[arg] for arg in node.args if isinstance(arg, Node)), default=0)
            _require(depths[node] <= MOST_DEPTH, f"it is nested more than {MOST_DEPTH} deep")
        except InvalidJob as error:
            raise InvalidJob(f"node {number}: {error}") from None
        nodes.append(node)
    return nodes


def _node(row: Any, nodes: list[Node]) -> Node:
    _require(type(row) is list and 2 < len(row) <= 2 + MOST_ITEMS, f"it is no operation on 1 to {MOST_ITEMS} operands")
    op, dtype, *operands = row
    _require(type(op) is str and op in FORMS, "its operation is unknown")
    form, args = FORMS[op], tuple(_resolved(operand, nodes) for operand in operands)
    _require(type(dtype) is str and dtype in form.dtypes, f"{op} cannot have that dtype")
    kinds, repeated = form.operands.split(), form.repeated.split()
    if repeated:
        kinds += repeated * max(1, (len(args) - len(kinds)) // len(repeated))
    _require(len(args) == len(kinds), f"{op} has the wrong number of operands")
    for at, (arg, kind) in enumerate(zip(args, kinds, strict=True)):
        _require(_KINDS[kind](arg, dtype), f"operand {at} of {op} is not of the kind {kind!r}")
    if op in _COMPARISONS:
        _require(args[0].dtype == args[1].dtype and args[0].dtype not in HALVES, f"{op} cannot compare those dtypes")
    if op == "floordiv":
        _require(any(isinstance(arg, Formula) for arg in args), "floordiv has only numbers")
    try:
        node: Node = intern(Formula if dtype == "index" else Scalar, op, dtype, args)
    except OverflowError:
        raise InvalidJob("its range is too wide") from None
    if isinstance(node, Formula):
        _require(not any(_WIDEST_RANGE < abs(end) < inf for end in (node.low, node.high)), "its range is too wide")
    _require(len(node.free) <= MOST_LOOPS, f"it depends on more than {MOST_LOOPS} loops")
    return node


def _resolved(x: Any, nodes: list[Node]) -> Any:
    """The node that `x` refers to, or else `x`."""
    if type(x) is dict and x.keys() == {"#"}:
        _require(type(x["#"]) is int and 0 <= x["#"] < len(nodes), "a reference names no earlier node")
        return nodes[x["#"]]
    return x


_annotations: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def _fields(kind: Any) -> dict[str, Any]:
    hints = _annotations(kind)
    return {name: hints[name] for name in kind.__match_args__}


def _decoded(x: Any, annotation: Any, nodes: list[Node], place: str, algorithms: Collection[type[Schedule]]) -> Any:
    """`x` as the type that a field declares. The types bound the recursion, whatever `x` holds."""
    x = _resolved(x, nodes)
    kinds = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    for kind in (*algorithms, *kinds) if Schedule in kinds else kinds:
        if get_origin(kind) is tuple and type(x) is list:
            _require(len(x) <= MOST_ITEMS, f"{place} has more than {MOST_ITEMS} items")
            return tuple(_decoded(item, get_args(kind)[0], nodes, place, algorithms) for item in x)
        key = getattr(kind, "algorithm", kind.__name__)
        if is_dataclass(kind) and kind is not Schedule and type(x) is dict and x.keys() == {key}:
            name, fields, values = kind.__name__, _fields(kind), x[key]
            least = len(fields) - (kind is Kernel)  # `serial.dumps` leaves out an empty `paired`
            _require(type(values) is list and least <= len(values) <= len(fields), f"a {name} has {len(fields)} fields")
            pairs = zip(values, fields.items(), strict=False)
            return kind(
                *(_decoded(value, hint, nodes, f"{name}.{field}", algorithms) for value, (field, hint) in pairs)
            )
        if type(x) is kind and (kind is not int or _is_integer(x)):
            return x
    raise InvalidJob(f"{place} has the wrong type")


def _check_settings(record: Any, known: dict[str, Collection[Any]]) -> None:
    """Each field is among its `known` values. One with none listed must be a name, or a number of modest size."""
    for field in _fields(type(record)):
        value = getattr(record, field)
        if field in known:
            allowed = value in known[field]
        else:
            parts = value if type(value) is tuple else (value,)
            allowed = all(map(_is_setting, parts))
        _require(allowed, f"{type(record).__name__}.{field} has a value that is not allowed")


def _is_setting(x: Any) -> bool:
    if type(x) is str:
        return not x or _NAME.fullmatch(x) is not None
    return x is None or (isinstance(x, int | float) and _SETTING_RANGE.start <= x < _SETTING_RANGE.stop)


def _check_target(target: Target) -> None:
    _require(target.name in TARGETS, f"Target.name is none of {', '.join(TARGETS)}")
    model = TARGETS[target.name]
    known: dict[str, Collection[Any]] = {field: (getattr(model, field),) for field in _MACHINE_FIELDS}
    choices = product(*([x, ""] for x in OPTIONAL_FEATURES[target.name]))
    known["features"] = [",".join(filter(None, (model.features, *chosen))) for chosen in choices]
    known["tune"] = (model.tune, *TUNINGS.get(model.triple, ()))
    _check_settings(target, known)


def _check_kernel(kernel: Kernel) -> None:
    buffers, axes = dict(enumerate(kernel.buffers)), set(kernel.axes)
    _require(COMPUTABLE.issuperset(kernel.buffers), "a buffer's dtype is unknown")
    _require(all(map(_is_loop, axes)) and len(axes) == len(kernel.axes), "the axes are not distinct loop variables")
    _require(len(axes) <= MOST_LOOPS, f"it has more than {MOST_LOOPS} axes")
    _require(axes.issuperset(kernel.ordered), "an ordered loop is no axis")
    _require(all(symbol.op == "symbol" for symbol in kernel.symbols), "Kernel.symbols holds what is no symbol")
    _require(all(weight in buffers for weight in (*kernel.weights, *kernel.paired)), "a weight is no buffer")
    for store in kernel.stores:
        _require(buffers.get(store.buffer) == store.value.dtype, "a store has no buffer of its dtype")
        _require(store.combiner in (None, *COMBINERS), "a store's combiner is unknown")
        _require(store.when.dtype == BOOL, "a store's condition is no bool")
    _require(all(free_in(root) <= axes for root in kernel.expressions), "a variable is used outside its loop")
    symbols = set(kernel.symbols)
    for node in walk([*kernel.axes, *kernel.expressions]):
        if node.op == "load":
            _require(buffers.get(node.args[0]) == node.dtype, "a load has no buffer of its dtype")
        elif node.op == "symbol":
            _require(node in symbols, "a symbol is not among Kernel.symbols")
