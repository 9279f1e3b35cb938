"""The interned, immutable node that index and scalar expressions are made of."""

from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Callable, Iterable
from operator import is_
from typing import Any, TypeVar
from weakref import ref

from firesteel.forks import INTERNING

NOTHING: frozenset[Any] = frozenset()


class Node:
    """Equal expressions are one object, so `==` and `is` agree and hashing costs nothing."""

    __slots__ = ("__weakref__", "args", "dtype", "free", "loads", "op", "symbolic")

    op: str
    dtype: str
    args: tuple[Any, ...]
    free: frozenset[Any]  # the loop variables that it depends on
    symbolic: bool  # whether a symbolic size occurs in it
    loads: bool  # whether it reads memory

    def finish(self) -> None:
        """Derive the cached facts, once, before the node is shared."""
        free, symbolic, loads = NOTHING, False, False
        for arg in self.args:
            if isinstance(arg, Node):
                if not arg.free <= free:
                    free = free | arg.free if free else arg.free
                symbolic |= arg.symbolic
                loads |= arg.loads
        self.free, self.symbolic, self.loads = free, symbolic, loads

    def rebuilt(self, args: list[Any]) -> Any:
        """The same operation on other operands, simplified."""
        raise NotImplementedError

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of {self} is not known while compiling")

    def __deepcopy__(self, memo: object) -> "Node":
        return self


N = TypeVar("N", bound=Node)


class _Interned(ref):  # type: ignore[type-arg]
    __slots__ = ("key",)

    key: tuple[Any, ...]


# A `WeakValueDictionary` would do, but its methods are Python, and took a tenth of a compile.
_interned: dict[tuple[Any, ...], _Interned] = {}


def _forget(dead: _Interned, table: object = _interned, remove: Any = _remove_dead_weakref) -> None:
    remove(table, dead.key)  # the defaults outlive the module's globals at exit


def intern(kind: type[N], op: str, dtype: str, args: tuple[Any, ...]) -> N:
    key = (op, dtype, args)
    if (known := _interned.get(key)) is not None and (node := known()) is not None:
        return node
    node = kind()
    node.op, node.dtype, node.args = op, dtype, args
    node.finish()
    mine = _Interned(node, _forget)
    mine.key = key
    with INTERNING:
        if (first := _interned.setdefault(key, mine)()) is None:
            _interned[key] = mine
    return node if first is None else first


def walk(roots: Iterable[Any], enter: Callable[[Any], bool] | None = None) -> list[Any]:
    """Each node under `roots` once, operands first. Nodes that `enter` rejects are left out."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Any, Any]] = []  # the nodes above, each with its operands that are still to be visited
    node: Any = None
    operands = iter(roots)
    while True:
        for arg in operands:
            if isinstance(arg, Node) and arg not in seen and (enter is None or enter(arg)):
                seen.add(arg)
                stack.append((node, operands))
                node, operands = arg, iter(arg.args)
                break
        else:
            if not stack:
                return order
            order.append(node)
            node, operands = stack.pop()


def rewrite(root: Any, done: dict[Any, Any], enter: Callable[[Any], bool]) -> Any:
    """Replace the nodes that are keys of `done`, which also collects every result on the way."""
    if not isinstance(root, Node):
        return root
    result = done.get(root)
    if result is None:
        if not enter(root):
            return root
        args = [rewrite(arg, done, enter) if isinstance(arg, Node) else arg for arg in root.args]
        same = all(map(is_, args, root.args))
        result = done[root] = root if same else root.rebuilt(args)
    return result


def substituter(mapping: dict[Any, Any]) -> Callable[[Any], Any]:
    """A function that puts indices in the place of loop variables, all at once."""
    changed = {old: new for old, new in mapping.items() if old is not new and isinstance(old, Node)}
    if not changed:
        return lambda root: root
    variables = frozenset(changed)

    def enter(node: Node) -> bool:
        return not variables.isdisjoint(node.free)

    return lambda root: rewrite(root, changed, enter)


def substitute(root: Any, mapping: dict[Any, Any]) -> Any:
    return substituter(mapping)(root)


def free_in(root: Any) -> frozenset[Any]:
    return root.free if isinstance(root, Node) else NOTHING
