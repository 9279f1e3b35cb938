"""Running a program so that its modules, its tensors and the random numbers are left as they were."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from firesteel.driver.interception import Lease, intercepting
from firesteel.pytorch import torch_private

# In inference mode these reach a dispatch mode whole, which would hide what they multiply or write.
_COMPOSITES = ("linear", "matmul", "conv1d", "conv2d", "conv3d", "batch_norm", "instance_norm")


class Rehearsal(torch_private.DispatchMode):
    """As a mode, it learns which tensors the program holds and writes. It keeps none of them alive."""

    def __init__(self) -> None:
        super().__init__()
        self.held: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self.written: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._lasting: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._values: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._tables: dict[int, tuple[Any, Any]] = {}

    @contextmanager
    def undone(self, owner: Any) -> Iterator[None]:
        """What an earlier rehearsal has seen written is put back too, as compiled code shows no operators."""
        _lease = Lease.take()
        for module in [*self._modules.values(), *[owner] * isinstance(owner, nn.Module)]:
            self._keep_attributes(module)
        for x in list(self.written.values()):
            self._keep_value(x)
        try:
            with torch.random.fork_rng(devices=()), intercepting(self._keep_attributes):
                yield
        finally:
            for x, value in reversed(self._values.values()):
                x.data.copy_(value)  # which leaves its version alone
            for table, items in self._tables.values():
                table.clear()
                (table.extend if isinstance(table, list) else table.update)(items)
            self._values, self._tables = {}, {}

    def is_held(self, x: torch.Tensor) -> bool:
        """Whether its memory is older than the call."""
        return x.layout == torch.strided and x.untyped_storage() not in self._made

    def disown(self, tensors: Sequence[torch.Tensor]) -> None:
        """They belong to the call."""
        storages = (x.untyped_storage() for x in tensors if x.layout == torch.strided)
        self._made.update(storage for storage in storages if storage not in self._lasting)

    def observe(self, name: str, args: Sequence[Any]) -> None:
        """Called before each operator."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if name in _COMPOSITES and torch_private.has_kernel(operator, "CompositeImplicitAutograd"):
            with self:
                return torch_private.open_composite(operator, args, kwargs)
        for x in filter(self.is_held, _tensors_among([*args, *kwargs.values()])):
            self.held[id(x)] = x
            self._lasting.add(x.untyped_storage())
        for x in filter(self.is_held, _tensors_among(_written_by(operator, args, kwargs))):
            self._keep_value(x if (base := torch_private.base_of(x)) is None else base)
        self.observe(name, args)
        result = operator(*args, **kwargs)
        self.disown(_tensors_among([result]))
        return result

    def _keep_value(self, x: torch.Tensor) -> None:
        if id(x) not in self._values:
            self.written[id(x)], self._values[id(x)] = x, (x, x.detach().clone())

    def _keep_attributes(self, module: nn.Module) -> None:
        if id(attributes := vars(module)) not in self._tables:
            self._modules[id(module)] = module
            for table in (attributes, *(x for x in attributes.values() if type(x) in (dict, list))):
                self._tables.setdefault(id(table), (table, table.copy()))


def _tensors_among(values: Sequence[Any]) -> list[torch.Tensor]:
    return [x for part in values for x in (part if type(part) in (list, tuple) else [part]) if torch.is_tensor(x)]


def _written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
    if operator is torch.ops.aten.native_batch_norm.default:  # its schema does not admit to the running statistics
        return args[3:5] if args[5] else ()
    schema = torch_private.schema_of(operator)
    written = ((at, x.name) for at, x in enumerate(schema.arguments) if x.alias_info and x.alias_info.is_write)
    return [args[at] if at < len(args) else kwargs.get(name) for at, name in written] if schema.is_mutable else ()
