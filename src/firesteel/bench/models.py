"""How every command names a model: a suite, timm or Hugging Face name, or `file.py:function`."""

import copy
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch

from firesteel.bench.measure import tensors_in
from firesteel.bench.suite import GROUPS, SUITE
from firesteel.errors import FiresteelError

_TEXT_LENGTH = 128
_DECODER_LENGTH = 16
_AUDIO_SAMPLES = 5 * 16_000
_IMAGE_SIDE = 224


class ModelError(FiresteelError):
    """A model could not be loaded or run as it was described. The message is one line."""


class Workload(NamedTuple):
    name: str
    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    calibration: tuple[tuple[torch.Tensor, ...], ...] = ()  # other `args`, for an engine that quantises
    held_out: tuple[tuple[torch.Tensor, ...], ...] = ()  # and still others, to measure its error on


class InputSizes(NamedTuple):
    """None leaves the choice to the model."""

    batch: int | None = None
    shape: tuple[int, ...] | None = None  # of one image: (height, width) or (channels, height, width)
    length: int | None = None  # in tokens, or in samples of audio


def load_model(
    name: str, sizes: InputSizes | None = None, dtype: torch.dtype | None = None, device: str | None = None
) -> Workload:
    """The model with seeded example inputs. `dtype` converts its weights and its floating-point inputs.

    `device` moves its weights and all its inputs.
    """
    sizes = sizes or InputSizes()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if name.endswith(".py") or ".py:" in name:
            workload = _from_file(name, sizes)
        elif name in SUITE:
            workload = _from_suite(name, sizes)
        elif name in GROUPS:
            raise ModelError(f"{name} is a group of programs. Name one of {', '.join(GROUPS[name])}.")
        elif name.startswith("timm/") or _is_timm_architecture(name):
            workload = _from_timm(name, sizes)
        else:
            workload = _from_transformers(name, sizes)
    if dtype is None and device is None:
        return workload

    def converted(x: Any) -> Any:
        if isinstance(x, dict):
            return {key: converted(part) for key, part in x.items()}
        if type(x) in (tuple, list):
            return type(x)(map(converted, x))
        if not isinstance(x, torch.nn.Module | torch.Tensor):
            return x
        floating = isinstance(x, torch.nn.Module) or x.is_floating_point()
        return x.to(device=device, dtype=dtype if floating else None)

    with blaming(f"Could not convert {name}"):
        return Workload(*map(converted, workload))


def device_of(workload: Workload) -> torch.device:
    """The GPU that holds an input or a weight, or else the CPU."""
    weights = workload.model.parameters() if isinstance(workload.model, torch.nn.Module) else ()
    tensors = *tensors_in((workload.args, workload.kwargs), only_own=True), *weights
    return next((x.device for x in tensors if x.is_cuda), torch.device("cpu"))


def describe_inputs(workload: Workload) -> str:
    def described(x: Any) -> str:
        if isinstance(x, torch.Tensor):
            return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
        return repr(x) if x is None or isinstance(x, bool | int | float) else type(x).__name__

    named = [f"{key}={described(x)}" for key, x in workload.kwargs.items()]
    return ", ".join([*map(described, workload.args), *named]) or "none"


@contextmanager
def blaming(what: str, source: str | None = None) -> Iterator[None]:
    """Turn any failure into one line that starts with `what`, and that gives the line if it lies in `source`."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == source]
        where = f" at line {lines[-1]}" if lines else ""
        first = next(iter(str(error).strip().splitlines()), "")
        raise ModelError(f"{what}{where}: {type(error).__name__}: {first}".removesuffix(": ")) from error


def blaming_eager(workload: Workload) -> AbstractContextManager[None]:
    """Blame a failure on the model in eager PyTorch, so that it is not taken for firesteel's."""
    return blaming(f"{workload.name} fails in eager PyTorch on inputs {describe_inputs(workload)}")


def check_in_eager(workload: Workload) -> None:
    with torch.no_grad(), blaming_eager(workload):
        args, kwargs = copy.deepcopy((workload.args, workload.kwargs))
        workload.model(*args, **kwargs)


def _refuse(name: str, sizes: InputSizes, *unused: str) -> None:
    for option in unused:
        if getattr(sizes, option) is not None:
            raise ModelError(f"--{option} does not apply to {name}.")


def _library(module: str) -> Any:
    if importlib.util.find_spec(module) is None:
        raise ModelError(f'This model needs {module}. Install the "models" extra: pip install "firesteel[models]"')
    with blaming(f"{module} cannot be imported"):
        return importlib.import_module(module)


def _from_suite(name: str, sizes: InputSizes) -> Workload:
    build = SUITE[name]
    _refuse(name, sizes, *(option for option in sizes._fields if option not in inspect.signature(build).parameters))
    for group, library in (("vision", "torchvision"), ("language", "transformers"), ("pretrained", "timm")):
        if name in GROUPS[group]:
            _library(library)
    with blaming(f"Could not build {name}"):
        model, inputs, *calls = build(**{option: size for option, size in sizes._asdict().items() if size is not None})
    return Workload(name, model, inputs, {}, *calls)


def _from_file(name: str, sizes: InputSizes) -> Workload:
    path, _, function_name = name.rpartition(":") if ".py:" in name else (name, "", "")
    if not os.path.isfile(path):
        raise ModelError(f"There is no file {path}.")
    if not function_name:
        raise ModelError(f"Name the function that returns (model, inputs), as in {path}:build.")
    source = os.path.abspath(path)
    spec = importlib.util.spec_from_file_location("firesteel_user_model", source)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, os.path.dirname(source))  # as for a script, its neighbours can be imported
    with blaming(f"{path} failed", source):
        spec.loader.exec_module(module)
    function = getattr(module, function_name, None)
    if not callable(function):
        raise ModelError(f"{path} has no function {function_name!r}.")
    with blaming(f"{name} failed", source):
        parameters = inspect.signature(function).parameters
        _refuse(name, sizes, *(option for option in sizes._fields if option not in parameters))
        result = function(**{option: size for option, size in sizes._asdict().items() if size is not None})
    if not (isinstance(result, tuple | list) and len(result) == 2 and callable(result[0])):
        raise ModelError(f"{name} must return (model, inputs), and it returned a {type(result).__name__}.")
    model, inputs = result
    if isinstance(inputs, Mapping):
        return Workload(name, model, (), dict(inputs))
    return Workload(name, model, tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        with blaming(f"Could not load {name}"):
            yield
    except ModelError as error:
        cause: BaseException | None = error
        while cause is not None:
            if getattr(getattr(cause, "response", None), "status_code", None) in (401, 403, 404):
                raise ModelError(
                    f"Found no model {name!r}, or no access to it. "
                    "Give a timm or Hugging Face name, a model's folder, or file.py:function. "
                    "`firesteel bench --list` names the suite."
                ) from error
            cause = cause.__cause__ or cause.__context__
        raise


def _is_timm_architecture(name: str) -> bool:
    if "/" in name or os.path.isdir(name) or importlib.util.find_spec("timm") is None:
        return False
    return bool(_library("timm").is_model(name))


def _from_timm(name: str, sizes: InputSizes) -> Workload:
    _refuse(name, sizes, "length")
    timm = _library("timm")
    with _downloading(name):
        model = timm.create_model(f"hf-hub:{name}" if "/" in name else name, pretrained=True).eval()
    return Workload(name, model, (_images(sizes, tuple(model.pretrained_cfg["input_size"])),), {})


def _images(sizes: InputSizes, usual: tuple[int, ...]) -> torch.Tensor:
    shape = sizes.shape or usual
    if len(shape) not in (2, 3):
        raise ModelError(f"--shape must be HEIGHTxWIDTH or CHANNELSxHEIGHTxWIDTH, not {'x'.join(map(str, shape))}.")
    with blaming("Could not make the input"):
        return torch.randn(sizes.batch or 1, *(*usual[:1], *shape)[-3:])


def _quiet_transformers() -> Any:
    transformers = _library("transformers")
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return transformers


def load_language_model(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """A causal language model from Hugging Face or a folder, and its tokenizer."""
    transformers = _quiet_transformers()
    with _downloading(name):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
        return model.eval(), transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def _from_transformers(name: str, sizes: InputSizes) -> Workload:
    transformers = _quiet_transformers()
    with _downloading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        declared = [getattr(transformers, kind, None) for kind in config.architectures or ()]
        kind = next(filter(None, declared), transformers.AutoModel)
        model = kind.from_pretrained(name, dtype=torch.float32, trust_remote_code=False).eval()
    with blaming(f"Could not make inputs for {name}"):
        return Workload(name, model, (), _transformers_inputs(name, model, sizes))


def _transformers_inputs(name: str, model: Any, sizes: InputSizes) -> dict[str, Any]:
    config, main, batch = model.config, model.main_input_name, sizes.batch or 1
    parameters = inspect.signature(model.forward).parameters
    inputs: dict[str, Any] = {}
    if main == "input_ids":
        inputs |= _text(config.get_text_config(), batch, sizes.length)
    elif main == "input_values":
        inputs[main] = torch.randn(batch, sizes.length or _AUDIO_SAMPLES)
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        inputs[main] = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
    elif main != "pixel_values":
        raise ModelError(f"{name} takes {main}, which firesteel cannot make up. Use file.py:function.")
    if main == "pixel_values" or (type(model).__name__.endswith("Model") and hasattr(config, "vision_config")):
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        side = getattr(vision, "image_size", None) or _IMAGE_SIDE
        sides = (side, side) if isinstance(side, int) else side
        inputs["pixel_values"] = _images(sizes, (getattr(vision, "num_channels", 3), *sides))
    else:
        _refuse(name, sizes, "shape")
    if config.is_encoder_decoder and "decoder_input_ids" in parameters and main != "input_ids":
        decoder = config.get_text_config(decoder=True)
        inputs["decoder_input_ids"] = _text(decoder, batch, sizes.length or _DECODER_LENGTH)["input_ids"]
    elif config.is_encoder_decoder and "decoder_input_ids" in parameters:
        inputs["decoder_input_ids"] = inputs["input_ids"].roll(1, 1)
    elif main == "pixel_values":
        _refuse(name, sizes, "length")
    if "use_cache" in parameters:
        inputs["use_cache"] = False
    return inputs


def _text(config: Any, batch: int, length: int | None) -> dict[str, torch.Tensor]:
    """Random tokens that end as a sentence does, with up to a quarter of each row left as padding."""
    limit = getattr(config, "max_position_embeddings", None) or 0  # -1 means that there is none
    length = length or (min(_TEXT_LENGTH, limit) if limit > 0 else _TEXT_LENGTH)
    # The two ends of a vocabulary hold the special tokens.
    tokens = torch.randint(config.vocab_size // 8, config.vocab_size * 7 // 8, (batch, length))
    filled = length - torch.arange(1, batch + 1)[:, None] * (length // 4) // batch
    mask = torch.arange(length) < filled
    end, pad = (getattr(config, f"{role}_token_id", None) for role in ("eos", "pad"))
    if isinstance(end, int) and 0 <= end < config.vocab_size:
        tokens.scatter_(1, filled - 1, end)
    if isinstance(pad, int) and 0 <= pad < config.vocab_size:
        tokens.masked_fill_(~mask, pad)
    return {"input_ids": tokens, "attention_mask": mask.long()}
