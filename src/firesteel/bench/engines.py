"""The ways to run a workload. Each makes a call that reads the workload's own input tensors."""

import copy
import importlib.util
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import firesteel
from firesteel.bench.measure import tensors_in
from firesteel.bench.models import Workload

Call = Callable[[], Any]

SEARCHING = {f"firesteel_space_{space}": space for space in (0, 1, 2)}  # each starts with no tuning database
_RIVALS = ("onnxruntime", "openvino")
INFERENCE_ONLY = ("inductor_best", *_RIVALS)
_BACKEND = "backend:"  # names a torch.compile backend even where an engine has the same name


def _eager(workload: Workload, dynamic: bool) -> Call:
    return partial(workload.model, *workload.args, **workload.kwargs)


def _direct(workload: Workload, dynamic: bool, **options: Any) -> Call:
    return partial(firesteel.compile(workload.model, dynamic=dynamic, **options), *workload.args, **workload.kwargs)


def _backend(name: str, workload: Workload, dynamic: bool) -> Call:
    return partial(torch.compile(workload.model, backend=name, dynamic=dynamic), *workload.args, **workload.kwargs)


def _inductor_best(workload: Workload, dynamic: bool) -> Call:
    from firesteel.pytorch.torch_private import tune_inductor_for_inference

    tune_inductor_for_inference()
    return _backend("inductor", workload, dynamic)


class _Flat(torch.nn.Module):
    """The workload as a function from a list of tensors to a tuple of them."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.model, self.inputs = workload.model, (workload.args, workload.kwargs)
        self.identities = [id(x) for x in tensors_in(self.inputs, only_own=True)]
        self.training = False

    def forward(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        args, kwargs = copy.deepcopy(self.inputs, dict(zip(self.identities, tensors, strict=True)))
        return tuple(tensors_in(self.model(*args, **kwargs)))


def to_onnx(workload: Workload, dynamic: bool) -> tuple[bytes, list[Any]]:
    """The model, and arrays that share its inputs' memory."""
    inputs = list(tensors_in((workload.args, workload.kwargs), only_own=True))
    shapes = ([dict.fromkeys(range(x.dim()), torch.export.Dim.AUTO) for x in inputs],) if dynamic else None
    program = torch.onnx.export(_Flat(workload), ([x.clone() for x in inputs],), dynamic_shapes=shapes, dynamo=True)
    assert program is not None
    return program.model_proto.SerializeToString(), [x.detach().numpy() for x in inputs]


def _onnxruntime(workload: Workload, dynamic: bool) -> Call:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    model, arrays = to_onnx(workload, dynamic)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return partial(session.run, None, {spec.name: x for spec, x in zip(session.get_inputs(), arrays, strict=True)})


def _openvino(workload: Workload, dynamic: bool) -> Call:
    os.environ["CI"] = "true"  # otherwise the import sends usage statistics
    import openvino

    model, arrays = to_onnx(workload, dynamic)
    core = openvino.Core()
    config = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(core.read_model(model), "CPU", config).create_infer_request()
    return lambda: request.infer(arrays, share_inputs=True).to_tuple()


_ENGINES: dict[str, Callable[[Workload, bool], Call]] = {
    "eager": _eager,
    "firesteel_direct": _direct,
    "firesteel_dynamic": lambda workload, _: _direct(workload, dynamic=True),
    "firesteel": partial(_backend, "firesteel"),
    **{name: partial(_direct, search_space=space) for name, space in SEARCHING.items()},
    "inductor_best": _inductor_best,
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
}


def prepare(engine: str, workload: Workload, dynamic: bool) -> Call:
    return _ENGINES.get(engine, partial(_backend, engine.removeprefix(_BACKEND)))(workload, dynamic)


def counts(engine: str, call: Any) -> dict[str, Any]:
    """The graphs that the engine captured, and what firesteel left to PyTorch."""
    from firesteel.pytorch.torch_private import dynamo_counts

    if engine in ("eager", *_RIVALS):
        return {}
    if engine in ("firesteel_direct", "firesteel_dynamic", *SEARCHING):
        report = call.func.report()
        return {
            "unique_graphs": report.variants,
            "fallbacks": list(report.fallbacks),
            "eager_calls": report.eager_calls,
        }
    ours = engine.removeprefix(_BACKEND) == "firesteel"
    return {**dynamo_counts(), "fallbacks": list(firesteel.backend_report().fallbacks) if ours else []}


def default_engines(device: str | None = None) -> list[str]:
    return ["firesteel_direct", "firesteel", *(name for name in _RIVALS if not why_unavailable(name, device))]


def why_unavailable(engine: str, device: str | None = None) -> str | None:
    if engine in _RIVALS and device == "cuda":
        return f"{engine} is measured on the CPU only."
    if engine in _RIVALS:
        missing = [name for name in (engine, "onnxscript") if importlib.util.find_spec(name) is None]
        return f'{engine} needs {" and ".join(missing)}: pip install "firesteel[rivals]".' if missing else None
    if engine in _ENGINES or engine.removeprefix(_BACKEND) in torch.compiler.list_backends(exclude_tags=()):
        return None
    return f"There is no engine {engine!r}. Choose from {', '.join(_ENGINES)}, or name a torch.compile backend."
