"""The ways to run a workload. Each makes a call that reads the workload's own input tensors."""

import copy
import importlib.util
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import firesteel
from firesteel.bench.measure import tensors_in
from firesteel.bench.models import ModelError, Workload

Call = Callable[[], Any]

SEARCHING = {f"firesteel_space_{space}": space for space in (0, 1, 2)}  # each starts with no tuning database
INT8 = ("firesteel_int8", "onnxruntime_int8", "openvino_int8")
# Each rival, with the packages that it needs beside the ONNX exporter's.
_RIVALS = {
    "onnxruntime": ("onnxruntime",),
    "openvino": ("openvino",),
    "onnxruntime_int8": ("onnxruntime",),
    "openvino_int8": ("openvino", "nncf"),
}
INFERENCE_ONLY = ("inductor_best", "firesteel_int8", *_RIVALS)
_BACKEND = "backend:"  # names a torch.compile backend even where an engine has the same name


def _eager(workload: Workload, dynamic: bool) -> Call:
    return partial(workload.model, *workload.args, **workload.kwargs)


def _direct(workload: Workload, dynamic: bool, **options: Any) -> Call:
    return partial(firesteel.compile(workload.model, dynamic=dynamic, **options), *workload.args, **workload.kwargs)


def _direct_int8(workload: Workload, dynamic: bool) -> Call:
    if workload.args and workload.kwargs:
        raise ModelError("A calibration call has positional or keyword arguments, and this model takes both.")
    calibration = workload.calibration or [workload.kwargs or workload.args]
    return _direct(workload, dynamic, quantize="int8", calibration=calibration)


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


def _calibration_arrays(workload: Workload) -> list[list[Any]]:
    calls = workload.calibration or [(workload.args, workload.kwargs)]
    return [[x.detach().numpy() for x in tensors_in(call, only_own=True)] for call in calls]


def _is_convolutional(workload: Workload) -> bool:
    """A vision transformer has a convolution or two for its patches."""
    layers = workload.model.modules() if isinstance(workload.model, torch.nn.Module) else ()
    return sum(isinstance(layer, torch.nn.Conv2d) for layer in layers) > 2


def _quantized_by_onnxruntime(model: bytes, workload: Workload) -> bytes:
    """As its guide advises: calibrated for convolutions, dynamic otherwise, and 7-bit weights on x86 without VNNI."""
    import onnx
    from onnxruntime import quantization

    graph = onnx.load_from_string(model)
    del graph.graph.value_info[:]  # the quantiser transposes weights, and then trips over their old shapes
    names = [spec.name for spec in graph.graph.input]
    feeds = (dict(zip(names, arrays, strict=True)) for arrays in _calibration_arrays(workload))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, Any] | None:
            return next(feeds, None)

    features = Path("/proc/cpuinfo").read_text()
    settings = {"per_channel": True, "reduce_range": "avx2" in features and "vnni" not in features}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        if _is_convolutional(workload):
            quantization.quantize_static(
                graph, path, Reader(), activation_type=quantization.QuantType.QUInt8, **settings
            )
        else:
            quantization.quantize_dynamic(graph, path, op_types_to_quantize=["MatMul"], **settings)
        return path.read_bytes()


def _quantized_by_nncf(graph: Any, workload: Workload) -> Any:
    os.environ["NNCF_CI"] = "1"  # otherwise it sends usage statistics
    import nncf

    calls = _calibration_arrays(workload)
    kind = None if _is_convolutional(workload) else nncf.ModelType.TRANSFORMER
    return nncf.quantize(graph, nncf.Dataset(calls), model_type=kind, subset_size=len(calls))


def _onnxruntime(workload: Workload, dynamic: bool, int8: bool = False) -> Call:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    model, arrays = to_onnx(workload, dynamic)
    model = _quantized_by_onnxruntime(model, workload) if int8 else model
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return partial(session.run, None, {spec.name: x for spec, x in zip(session.get_inputs(), arrays, strict=True)})


def _openvino(workload: Workload, dynamic: bool, int8: bool = False) -> Call:
    os.environ["CI"] = "true"  # otherwise the import sends usage statistics
    import openvino

    model, arrays = to_onnx(workload, dynamic)
    core = openvino.Core()
    config = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    graph = core.read_model(model)
    graph = _quantized_by_nncf(graph, workload) if int8 else graph
    request = core.compile_model(graph, "CPU", config).create_infer_request()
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
    "firesteel_int8": _direct_int8,
    "onnxruntime_int8": partial(_onnxruntime, int8=True),
    "openvino_int8": partial(_openvino, int8=True),
}


def prepare(engine: str, workload: Workload, dynamic: bool) -> Call:
    return _ENGINES.get(engine, partial(_backend, engine.removeprefix(_BACKEND)))(workload, dynamic)


def counts(engine: str, call: Any) -> dict[str, Any]:
    """The graphs that the engine captured, and what firesteel left to PyTorch."""
    from firesteel.pytorch.torch_private import dynamo_counts

    if engine in ("eager", *_RIVALS):
        return {}
    if engine in ("firesteel_direct", "firesteel_dynamic", "firesteel_int8", *SEARCHING):
        report = call.func.report()
        return {
            "unique_graphs": report.variants,
            "fallbacks": list(report.fallbacks),
            "eager_calls": report.eager_calls,
        }
    ours = engine.removeprefix(_BACKEND) == "firesteel"
    return {**dynamo_counts(), "fallbacks": list(firesteel.backend_report().fallbacks) if ours else []}


def default_engines(device: str | None = None) -> list[str]:
    rivals = [name for name in _RIVALS if name not in INT8 and not why_unavailable(name, device)]
    return ["firesteel_direct", "firesteel", *rivals]


def why_not_installed(engine: str, *packages: str) -> str | None:
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    return f'{engine} needs {" and ".join(missing)}: pip install "firesteel[rivals]".' if missing else None


def why_unavailable(engine: str, device: str | None = None) -> str | None:
    if engine in _RIVALS and device == "cuda":
        return f"{engine} is measured on the CPU only."
    if engine in _RIVALS:
        return why_not_installed(engine, *_RIVALS[engine], "onnxscript")
    if engine in _ENGINES or engine.removeprefix(_BACKEND) in torch.compiler.list_backends(exclude_tags=()):
        return None
    return f"There is no engine {engine!r}. Choose from {', '.join(_ENGINES)}, or name a torch.compile backend."
