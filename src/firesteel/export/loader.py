"""A model that firesteel has exported, for Python that has only NumPy. `load()` returns it as a function."""

import ctypes
import json
import math
import operator
import os
import weakref
from typing import Any

import numpy

_NAME = "model"
_VERSION = 1
_FOLDER = os.path.dirname(os.path.abspath(__file__))
# NumPy has no bfloat16, so that travels as its bits.
_DTYPES = dict(enumerate("float32 float64 float16 uint16 int64 int32 int16 int8 uint8 bool".split(), 1))
_MOST_AXES = 8

BAD_ARGUMENT, BAD_SHAPE, BAD_VALUE, BAD_WEIGHTS, UNSUPPORTED_CPU, OUT_OF_MEMORY = range(1, 7)


class Error(RuntimeError):
    """The library's message, with its status as `code`."""

    code = 0


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("bytes", ctypes.c_size_t),
        ("dtype", ctypes.c_int64),
        ("rank", ctypes.c_int64),
        ("shape", ctypes.c_int64 * _MOST_AXES),
    )


def load(weights: "str | os.PathLike[str] | None" = None, threads: int = 0) -> "Model":
    """`weights` is the file beside this one by default. With 0 threads, it takes one for each core that it may use."""
    return Model(os.path.join(_FOLDER, f"{_NAME}.weights") if weights is None else weights, threads)


class Model:
    """Call it as the original, with arrays for tensors. `inputs` and `outputs` have names, dtypes and shapes."""

    def __init__(self, weights: "str | os.PathLike[str]", threads: int) -> None:
        self._c = c = _functions()
        self._handle = ctypes.c_void_p()
        if b"\0" in (path := os.fsencode(weights)):
            raise ValueError("The path of the weights holds a null byte.")
        self._check(c["load"](path, max(-1, min(operator.index(threads), 1 << 62)), ctypes.byref(self._handle)))
        weakref.finalize(self, c["free"], self._handle).atexit = False  # at exit, a thread may still be in a call
        self.target: str = c["target"](self._handle).decode()
        self._inputs, self._outputs = _described(c["inputs"]), _described(c["outputs"])
        self.inputs, self.outputs = (
            [(x.name.decode(), _DTYPES[x.dtype], tuple(x.shape[: x.rank])) for x in side]
            for side in (self._inputs, self._outputs)
        )
        signature = json.loads(c["signature"]())
        self._parameters, self._result = dict(signature["parameters"]), signature["result"]
        self._written = signature["written"]

    def _check(self, status: int) -> None:
        if status:
            error = Error(self._c["error"]().decode(errors="replace"))
            error.code = status
            raise error

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._parameters, args, strict=False))
        if len(args) > len(given) or not kwargs.keys() <= self._parameters.keys() - given.keys():
            raise TypeError(f"{_NAME} takes the arguments {list(self._parameters)}, each once.")
        given.update(kwargs)
        values: dict[int, Any] = {}
        for name, tree in self._parameters.items():
            if name in given:
                _take_apart(name, tree, given[name], values)
            elif "value" not in tree:
                raise TypeError(f"{_NAME} needs the argument {name!r}.")
        inputs, outputs = type(self._inputs).from_buffer_copy(self._inputs), type(self._outputs)()
        arrays = [self._dense(at, values[at]) for at in range(len(inputs))]
        for tensor, x in zip(inputs, arrays, strict=True):
            tensor.data, tensor.bytes, tensor.rank = x.ctypes.data, x.nbytes, x.ndim
            tensor.shape[: x.ndim] = x.shape[:_MOST_AXES]
        call = self._handle, inputs, len(inputs), outputs, len(outputs)
        self._check(self._c["output_shapes"](*call))
        memory = [numpy.empty(tensor.bytes, numpy.uint8) for tensor in outputs]
        for tensor, x in zip(outputs, memory, strict=True):
            tensor.data = x.ctypes.data
        self._check(self._c["run"](*call))
        for at in self._written:
            if arrays[at] is not values[at]:
                values[at][...] = arrays[at]
        results = []
        for tensor, x in zip(outputs, memory, strict=True):
            shape = tensor.shape[: tensor.rank]
            results.append(x.view(_DTYPES[tensor.dtype])[: math.prod(shape)].reshape(shape))
        return _put_together(self._result, results)

    def _dense(self, at: int, x: Any) -> numpy.ndarray:
        name, dtype, _ = self.inputs[at]
        if at in self._written and not (isinstance(x, numpy.ndarray) and x.flags.writeable):
            raise TypeError(f"{name!r} is written in place, so it must be a writable array.")
        array = numpy.asarray(x)
        if array.dtype != dtype:
            raise TypeError(f"{name!r} must be an array of {dtype}, not of {array.dtype}.")
        return array if array.flags.c_contiguous and array.flags.aligned else array.copy()

    def __reduce__(self) -> Any:
        raise TypeError("A loaded model cannot be pickled or copied. Call load() again.")


def _functions() -> dict[str, Any]:
    # The dynamic loader knows a library by its path, so a file that has replaced another needs its own spelling.
    file = f"lib{_NAME}.so"
    spelling = f"{os.stat(os.path.join(_FOLDER, file)).st_ino:b}".replace("0", "/").replace("1", "./")
    library = ctypes.CDLL(f"{_FOLDER}/{spelling}{file}")
    if (version := library[f"{_NAME}_version"]()) != _VERSION:
        raise Error(f"{file} has version {version} of the interface, and this loader is for version {_VERSION}.")
    pointer, size, text, status = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_int
    types: dict[str, tuple[Any, ...]] = {
        **dict.fromkeys(("signature", "error"), (text,)),
        **dict.fromkeys(("inputs", "outputs"), (size, pointer, size)),
        **dict.fromkeys(("output_shapes", "run"), (status, pointer, pointer, size, pointer, size)),
        "load": (status, text, ctypes.c_int64, pointer),
        "target": (text, pointer),
        "free": (None, pointer),
    }
    return {name: ctypes.CFUNCTYPE(*kinds)((f"{_NAME}_{name}", library)) for name, kinds in types.items()}


def _described(function: Any) -> Any:
    tensors = (_Tensor * function(None, 0))()
    function(tensors, len(tensors))
    return tensors


def _take_apart(name: str, tree: dict[str, Any], x: Any, values: dict[int, Any]) -> None:
    ((kind, content),) = tree.items()
    if kind == "tensor":
        values[content] = x
    elif kind == "number":
        values[content] = numpy.int64(operator.index(x))
    elif kind == "value":
        if json.dumps(x, default=repr) != json.dumps(content):
            raise ValueError(f"{name!r} was {content!r} at export, and cannot be {x!r}.")
    elif kind == "dict":
        keys = [_hashable(key) for key, _ in content]
        if not hasattr(x, "keys") or {*x.keys()} != {*keys}:
            raise TypeError(f"{name!r} must be a dict with the keys {keys}.")
        for key, (_, part) in zip(keys, content, strict=True):
            _take_apart(f"{name}.{key}", part, x[key], values)
    elif isinstance(x, (tuple, list)) and len(x) == len(content):
        for at, part in enumerate(content):
            _take_apart(f"{name}.{at}", part, x[at], values)
    else:
        raise TypeError(f"{name!r} must be a {kind} of {len(content)} items.")


def _put_together(tree: dict[str, Any], arrays: list[numpy.ndarray]) -> Any:
    ((kind, content),) = tree.items()
    if kind == "tensor":
        return arrays[content]
    if kind == "number":
        return arrays[content].item()
    if kind == "value":
        return _hashable(content)
    if kind == "dict":
        return {_hashable(key): _put_together(part, arrays) for key, part in content}
    parts = [_put_together(part, arrays) for part in content]
    return parts if kind == "list" else tuple(parts)


def _hashable(x: Any) -> Any:
    """JSON holds a tuple as a list."""
    return tuple(map(_hashable, x)) if isinstance(x, list) else x
