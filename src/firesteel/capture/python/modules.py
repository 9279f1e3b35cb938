"""Shortcuts for what two `nn.Module` methods usually read. Those methods are half of a model's instructions."""

import types
from typing import Any

from firesteel.capture.python.heap import Heap
from firesteel.capture.python.objects import ABSENCE
from firesteel.ir import access
from firesteel.ir.signature import Guard, Plain, Same
from firesteel.pytorch import torch_private

_HOOKS = [(name, Plain(name)) for name in torch_private.MODULE_HOOKS]
_FALSE = Same(False)


class Shortcuts:
    """Each method says whether it has covered the call. If not, its instructions must be followed."""

    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        self._followed: set[type] = set()  # classes whose other reads a followed call has recorded
        self._unhooked: set[int] = set()

    def _is_ordinary(self, module: Any) -> bool:
        return self.heap.class_attribute(type(module), "__getattribute__") is object.__getattribute__

    def attribute(self, module: Any, name: Any) -> bool:
        """A parameter, a buffer or a child."""
        heap = self.heap
        entry = heap.entries.get(id(module))
        if entry is None or type(name) is not str or not self._is_ordinary(module):
            return False
        attributes = heap.attributes(entry)
        for key in torch_private.MODULE_TABLES:
            heap.item(attributes, key)
            table = heap.entries.get(id(attributes.value.get(key)))
            if table is None or type(table.value) is not dict:
                return False
            heap.item(table, name)
            if name in table.value:
                break
        return True

    def call(self, module: Any) -> bool:
        """Of a module that has no hooks, and whose `forward` is a method."""
        heap, kind = self.heap, type(module)
        entry = heap.find(module)
        if entry is None or kind not in self._followed or torch_private.has_global_hooks():
            self._followed.add(kind)
            return False
        heap.attribute(module, "forward")
        attributes = heap.attributes(entry)
        table, source = attributes.value, attributes.source
        hooks = [table.get(name, True) for name, _ in _HOOKS]
        usual = type(heap.class_attribute(kind, "forward")) is types.FunctionType and "forward" not in table
        untouched = not (attributes.written or attributes.whole or any(id(x) in heap.entries for x in hooks))
        if not (usual and untouched and type(source) is Same and self._is_ordinary(module)) or any(hooks):
            return False
        if id(module) not in self._unhooked:
            self._unhooked.add(id(module))
            line = heap.line()
            for (name, key), empty in zip(_HOOKS, map(Same, hooks), strict=True):
                whole = f"{entry.name}.{name}"
                heap.guards += (
                    Guard(dict.get, (source, key, ABSENCE), empty, whole, line),
                    Guard(access.is_filled, (empty,), _FALSE, f"whether {whole} has items", line),
                )
        return True
