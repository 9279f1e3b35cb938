"""What the survey measures, and which figures it shows."""

from collections.abc import Mapping
from typing import NamedTuple

from firesteel.bench.runner import Settings
from firesteel.bench.suite import GROUPS
from firesteel.bench.twins import TWINS


class Figure(NamedTuple):
    title: str
    column: str
    unit: str  # s, MB, tokens/s, or nothing
    scale: float = 1.0  # from the column to the unit
    leaves_out: str = ""  # an engine of ours for which it means nothing


class Job(NamedTuple):
    """One model. `engines` has each of ours, with its peers."""

    model: str
    engines: Mapping[str, tuple[str, ...]]
    settings: Settings = Settings(turns=7, seconds=0.7)
    warm: bool = False


class Section(NamedTuple):
    title: str
    remark: str
    jobs: tuple[Job, ...]
    figures: tuple[Figure, ...]  # speed and the first call come first, for the plot
    plotted: tuple[tuple[str, str, str], ...] = ()  # a label, a model and an engine


_LATENCY = Figure("latency", "abs_latency", "s", 1e-3)
_FIRST_CALL = Figure("first call", "compilation_latency", "s")
_DIRECT, _ONNX = "firesteel_direct", ("onnxruntime", "openvino")
_BRIEF = Job("", {}).settings
_ONE_THREAD = _BRIEF._replace(threads=1)
_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

SECTIONS = {
    "inference": Section(
        "Inference",
        "Float32 at batch 1. The first call and the peak memory of ONNX Runtime and OpenVINO include the export to "
        "ONNX. The peers have fixed sizes, also beside `firesteel_dynamic`.",
        tuple(
            Job(model, {_DIRECT: _ONNX, "firesteel_dynamic": _ONNX})
            for model in ("resnet50", "densenet121", "mobilenet_v2", "bert", "gpt2")
        ),
        (_LATENCY, _FIRST_CALL, Figure("peak memory", "dynamo_peak_mem", "MB", 1e3)),
        tuple((model, model, _DIRECT) for model in ("resnet50", "mobilenet_v2", "bert", "gpt2")),
    ),
    "first_call": Section(
        "First call",
        "A cold call starts from an empty cache. A warm one is a second process's, on the first one's cache.",
        (Job("resnet50", {_DIRECT: ("inductor",)}, Settings(turns=1, seconds=0.1), warm=True),),
        (_FIRST_CALL._replace(title="cold"), Figure("warm", "warm_latency", "s")),
    ),
    "overhead": Section(
        "Overhead",
        "On one thread. `firesteel` is the `torch.compile` backend.",
        (
            *(
                Job(model, dict.fromkeys((_DIRECT, "firesteel"), ("onnxruntime", "inductor_best")), _ONE_THREAD)
                for model in ("lennard_jones", "equation_of_state")
            ),
            Job("equation_of_state_1m", {_DIRECT: ("inductor",)}, _ONE_THREAD),
        ),
        (_LATENCY, _FIRST_CALL),
        tuple((model, model, _DIRECT) for model in ("lennard_jones", "equation_of_state_1m")),
    ),
    "int8": Section(
        "Int8",
        "Pretrained models on real text and photographs. The first call includes the calibration. The error is "
        "relative to float32 eager's results, on held-out inputs.",
        tuple(Job(model, {"firesteel_int8": ("onnxruntime_int8", "openvino_int8")}) for model in GROUPS["pretrained"]),
        (_LATENCY, _FIRST_CALL, Figure("RMS error", "error", "")),
        tuple((f"{name}, int8", f"{name}_pretrained", "firesteel_int8") for name in ("bert", "resnet50")),
    ),
    "generation": Section(
        "Generation",
        "A prompt of 128 tokens, and 32 more. The first answer includes converting and quantising. The divergence "
        "is from float32 eager's distribution, in nats.",
        (
            Job(
                _LANGUAGE_MODEL,
                {_DIRECT: ("llama_f32",), "firesteel_int8": ("llama_q8_0",), "firesteel_int4": ("llama_q4_0",)},
                Settings(turns=3, generate=32),
            ),
        ),
        (
            Figure("decode", "decode", "tokens/s"),
            Figure("first answer", "first_seconds", "s"),
            Figure("prompt", "prompt", "tokens/s"),
            Figure("divergence", "divergence", "", leaves_out=_DIRECT),
        ),
        tuple((f"SmolLM2-135M, {x}", _LANGUAGE_MODEL, f"firesteel_{x}") for x in ("int8", "int4")),
    ),
    "training": Section(
        "Training",
        "Whole steps with Adam, beside JAX where the program has a twin, and otherwise beside Inductor.",
        tuple(
            Job(model, {_DIRECT: ("jax" if model in TWINS else "inductor",)}, _BRIEF._replace(train=True))
            for model in GROUPS["training"]
        ),
        (_LATENCY._replace(title="step"), _FIRST_CALL._replace(title="first 3 steps")),
        tuple((model, model, _DIRECT) for model in ("heat_equation", "small_transformer")),
    ),
    "export": Section(
        "Export",
        "Called from C. The first answer runs from the start of the process.",
        tuple(Job(model, {"firesteel_export": ("onnxruntime_c",)}) for model in ("lennard_jones", "resnet50")),
        (
            _LATENCY,
            Figure("first answer", "first_answer_seconds", "s"),
            Figure("peak memory", "process_bytes", "MB", 1e-6),
            Figure("library", "library_bytes", "MB", 1e-6),
            Figure("weights", "weights_bytes", "MB", 1e-6),
        ),
        (("resnet50, from C", "resnet50", "firesteel_export"),),
    ),
}
