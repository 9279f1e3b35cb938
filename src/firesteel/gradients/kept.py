"""Keeps a call's original inputs. Unlike eager, `backward()` needs all of them, and the caller may change some."""

import ctypes
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from firesteel.ir.signature import InputSpec
from firesteel.pytorch import eager, torch_private

_SMALL_BYTES = 1 << 14


class _Pack:
    """Small weights of one dtype and device. A network has too many to copy them one by one."""

    def __init__(self, positions: list[int]) -> None:
        self.positions = positions
        self._memory: tuple[list[int], list[Any]] = [], []  # their addresses at the last call, and a buffer over each

    def copy(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        tensors = [inputs[at] for at in self.positions]
        if not (tensors[0].is_cpu and torch_private.const_address):
            return torch_private.flattened([*tensors, tensors[0].new_empty(0)])
        # `torch.cat` takes microseconds for each tensor, and wakes PyTorch's threads.
        addresses, memory = [*map(torch_private.const_address, tensors)], self._memory
        if addresses != memory[0]:
            buffers = [(ctypes.c_char * x.nbytes).from_address(at) for x, at in zip(tensors, addresses, strict=True)]
            memory = self._memory = addresses, buffers
        return torch.frombuffer(bytearray().join(memory[1]), dtype=tensors[0].dtype)


class Copying(NamedTuple):
    """The positions of the inputs to copy, in packs or one by one. Large weights are not copied."""

    packs: list[_Pack]
    others: list[int]

    @staticmethod
    def of(specs: Sequence[InputSpec], inputs: Sequence[torch.Tensor]) -> "Copying":
        packs, others = defaultdict(list), []
        for at, (spec, x) in enumerate(zip(specs, inputs, strict=True)):
            if spec.weight and 0 < x.nbytes <= _SMALL_BYTES and x.is_contiguous():
                packs[x.dtype, x.device].append(at)
            elif not spec.weight or x.nbytes <= _SMALL_BYTES:
                others.append(at)
        return Copying([*map(_Pack, packs.values())], others)


class Kept:
    def __init__(self, specs: Sequence[InputSpec], copying: Copying, inputs: Sequence[torch.Tensor]) -> None:
        self._specs, self._inputs, self._versions = specs, inputs, torch_private.versions_of(inputs)
        self._copies: dict[int, torch.Tensor] = {}
        with torch.no_grad(), torch_private.no_autocast():
            self._packs = [(pack.positions, pack.copy(inputs)) for pack in copying.packs]
            for at in copying.others:
                x = inputs[at]
                if not (x.requires_grad and x.is_leaf and x.nbytes > _SMALL_BYTES):  # a weight in all but name
                    self._copies[at] = x.clone() if x.is_contiguous() else eager.copy_to(x, x.device)
        with torch.enable_grad():  # a write would give these another history too
            earlier = [at for at in self._copies if not inputs[at].is_leaf]
            self._histories = {at: _StandIn.apply(inputs[at], [self._copies[at]]) for at in earlier}

    def restored(self, differentiable: Sequence[bool], attached: bool) -> tuple[list[torch.Tensor], list[int]]:
        """New tensors, with the inputs' histories if `attached`, and the positions of those written since."""
        copies, versions = dict(self._copies), torch_private.versions_of(self._inputs)
        for pack, joined in self._packs:
            shapes: list[Any] = [self._specs[at].shape for at in pack]
            parts = joined.split([torch.Size(shape).numel() for shape in shapes])
            copies |= {at: x.view(shape).clone() for at, x, shape in zip(pack, parts, shapes, strict=True)}
        changed = [at for at, version in enumerate(versions) if version != self._versions[at]]
        if any(at not in copies for at in changed):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                "a compiled call needs its large weights and buffers as they were. Change them after backward()."
            )
        inputs = []
        for at, x in enumerate(self._inputs):
            value, source = copies[at].data if at in copies else x.detach(), self._histories.get(at, x)
            if differentiable[at] and attached and source.requires_grad:
                inputs.append(_StandIn.apply(source, [value]))
            else:
                inputs.append(value.requires_grad_() if differentiable[at] else value)
        return inputs, changed


class _StandIn(torch.autograd.Function):
    """One tensor's history with another's value. The value is passed in a list, or the result would be a view."""

    @staticmethod
    def forward(context: Any, source: torch.Tensor, value: list[torch.Tensor]) -> torch.Tensor:
        context.set_materialize_grads(False)
        return value[0].detach()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, None]:
        return gradients[0], None
