"""The interned, immutable node that index and scalar expressions are made of."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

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
_interned: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


def intern(kind: type[N], op: str, dtype: str, args: tuple[Any, ...]) -> N:
    key = (op, dtype, args)
    node = _interned.get(key)
    if node is None:
        node = kind()
        node.op, node.dtype, node.args = op, dtype, args
        node.finish()
        with INTERNING:
            node = _interned.setdefault(key, node)
    return node


def walk(roots: Iterable[Any], enter: Callable[[Any], bool] | None = None) -> list[Any]:
    """Each node under `roots` once, operands first. Nodes that `enter` rejects are left out."""
    order: list[Node] = []
    seen: set[Node] = set()
    # Each entry is a node, and its operands that are still to be visited.
    stack: list[tuple[Any, Any]] = [(None, iter(roots))]
    while stack:
        for arg in stack[-1][1]:
            if isinstance(arg, Node) and arg not in seen and (enter is None or enter(arg)):
                seen.add(arg)
                stack.append((arg, iter(arg.args)))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]


def rewrite(root: Any, done: dict[Any, Any], enter: Callable[[Any], bool]) -> Any:
    """Replace the nodes that are keys of `done`, which also collects every result on the way."""
    if not isinstance(root, Node):
        return root
    result = done.get(root)
    if result is None:
        if not enter(root):
            return root
        args = [rewrite(arg, done, enter) for arg in root.args]
        same = all(new is old for new, old in zip(args, root.args, strict=True))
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
