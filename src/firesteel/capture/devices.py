"""Where eager PyTorch keeps each tensor of a program that uses a GPU. The compiled program keeps them all there."""

from collections.abc import Sequence

import torch

from firesteel.capture.application import Application
from firesteel.capture.dataflow import Dataflow
from firesteel.capture.handles import Handle
from firesteel.capture.operators import Operator
from firesteel.capture.result import Untraceable
from firesteel.pytorch.eager import CPU

_BINARY_WITHOUT_TAG = frozenset({"floor_divide", "rsub"})
_LAST_MAY_BE_ON_CPU = frozenset({"fill", "masked_fill", "index_fill"})
_INDEXING = frozenset({"index", "_unsafe_index", "index_put", "_index_put_impl", "_unsafe_index_put"})


def resolved(device: torch.device) -> torch.device:
    """The device as a tensor that is made on it would report it."""
    if device.type == "cpu":
        return device
    if device.type != "cuda" or torch.version.hip:
        raise Untraceable(f"the program uses the device {device}")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


class Devices:
    """The GPUs that a program has used so far. The first is the program's device."""

    def __init__(self, flow: Dataflow) -> None:
        self.gpus: list[torch.device] = []
        self._flow = flow

    def meet(self, device: torch.device) -> None:
        """Note that the program uses `device`."""
        if device.type == "cpu" or device in self.gpus:
            return
        if not self.gpus:
            torch.cuda.init()
            flow = self._flow
            flow.examples.device, flow.builder.gpu_program = device, True
            flow.examples.watch_generators()
            for application in flow.applications:
                application.move_to_host()
        self.gpus.append(device)

    def require_one_gpu(self, application: Application, operands: Sequence[Handle]) -> None:
        """Refuse an operator that spans GPUs. If eager raises an error for it, that comes first."""
        homes, examples = {x.cell.value.number: x.cell.device for x in operands}, self._flow.examples
        if len(set(homes.values()) - {CPU}) > 1:
            examples.compute([x.value for x in application.operands])
            if not application.operator.random and application.operator.builtin:
                numbers = {x.value.number: examples.device for x in application.operands}
                examples.run_across(application, numbers | homes)
            self.require_one_home((), ())

    def require_one_home(self, written: Sequence[Handle], returned: Sequence[Handle]) -> None:
        """What the caller sees of a program on a GPU must be on that GPU. `written` are its inputs that change."""
        if len(gpus := self.gpus) > 1:
            raise Untraceable(f"the program uses both {gpus[0]} and {gpus[1]}")
        for verb, handles in (("writes to", written), ("returns", returned)):
            if gpus and any(x.cell.device == CPU for x in handles):
                raise Untraceable(f"the program uses {gpus[0]} and {verb} a tensor on the CPU")


def home_of(operator: Operator, operands: Sequence[Handle], asked: torch.device | None) -> torch.device:
    """The device of the operator's results."""
    if asked is not None:
        return CPU if asked.type == "cpu" else asked
    if operands and (operator.is_view or _stem(operator) == "copy"):
        return operands[0].cell.device
    return next((x.cell.device for x in operands if x.cell.device != CPU), CPU)


def surely_accepts(operator: Operator, operands: Sequence[Handle], written: Sequence[Handle]) -> bool:
    """Whether eager is known to take the operands where they are. If not, it gets the call, and may well raise."""
    stem, devices = _stem(operator), {x.cell.device for x in operands}
    if len(devices) < 2 or stem == "copy":
        return True
    on_cpu = [x for x in operands if x.cell.device == CPU]
    if len(devices - {CPU}) > 1 or any(x in written for x in on_cpu):
        return False
    if stem in _INDEXING:
        values = operands[-1] if "put" in stem else None
        return operands[0] not in on_cpu and not (values is not None and values in on_cpu and values.view.shape)
    if any(x.view.shape for x in on_cpu):
        return False
    if stem in _LAST_MAY_BE_ON_CPU:
        return on_cpu == [operands[-1]] and "value" in operator.names and operator.types["value"] == "Tensor"
    binary = len(operands) == 2 and (operator.pointwise or stem in _BINARY_WITHOUT_TAG)
    return stem == "where" or (binary and not stem.startswith("clamp"))


def _stem(operator: Operator) -> str:
    return operator.family.removeprefix("aten.").removesuffix("_")
