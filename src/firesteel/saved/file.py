"""The container: a safetensors file with a version and checksums, written whole or not at all."""

import ctypes
import hashlib
import json
import os
import secrets
import stat
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch

from firesteel.errors import FiresteelError, FormatError
from firesteel.pytorch import torch_private
from firesteel.runtime.threads import run_jobs

VERSION = 3
_PLAIN_VERSION = 2  # only quantised programs need more, so earlier releases go on opening the others
_MARK = "firesteel_format"


class Contents(NamedTuple):
    program: Any  # as JSON
    code: Mapping[str, bytes]
    weights: Mapping[str, torch.Tensor]


def write(path: str, contents: Contents) -> None:
    sums = _weight_sums(contents.weights)
    texts = {"program": contents.program, "crc32": sums}
    plain = {name: json.dumps(x, separators=(",", ":"), allow_nan=False).encode() for name, x in texts.items()}
    parts = {name: zlib.compress(data, 1) for name, data in {**plain, **contents.code}.items()}
    tensors = {name: torch.frombuffer(bytearray(data), dtype=torch.uint8) for name, data in parts.items()}
    metadata = {_MARK: str(VERSION if "quantize" in contents.program else _PLAIN_VERSION), "sha256": _checksum(parts)}
    path = os.path.realpath(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError(f"{path} cannot be replaced: it is not a regular file.")
    temporary = os.path.join(os.path.dirname(path), f".firesteel-{secrets.token_hex(8)}.partial")
    try:
        with open(temporary, "xb"):
            mode = os.stat(path if os.path.exists(path) else temporary).st_mode
        safetensors.torch.save_file({**tensors, **contents.weights}, temporary, metadata)
        if _weight_sums(contents.weights) != sums:
            raise FiresteelError(f"{path} was not saved: another thread or process wrote to the weights meanwhile.")
        with open(temporary, "rb") as file:
            os.fchmod(file.fileno(), stat.S_IMODE(mode))
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    except safetensors.SafetensorError as error:
        raise OSError(f"{path} could not be written: {error}") from None
    finally:
        with suppress(OSError):
            os.unlink(temporary)


def read(path: str) -> Contents:
    """The weights are copies, so the file may change or go afterwards."""
    with open(path, "rb") as raw:
        start = raw.read(4096)
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            _check_version(path, metadata.get(_MARK))
            weights = [name for name in names if name.startswith("weights.")]
            parts = {name: _bytes(file.get_tensor(name)) for name in set(names).difference(weights)}
            if _checksum(parts) != metadata.get("sha256"):
                raise FormatError(f"{path} is damaged: its checksum does not match.")
            code = {name: zlib.decompress(data) for name, data in parts.items()}
            program = json.loads(code.pop("program"))
            sums = json.loads(code.pop("crc32")) if "crc32" in code else None  # format 1 has none
            mapped = {name: file.get_tensor(name) for name in weights}
            copies = {name: torch.empty_like(x) for name, x in mapped.items()}
            run_jobs((partial(copies[name].copy_, x) for name, x in mapped.items()), torch.get_num_threads())
            if sums is not None and (actual := _weight_sums(copies)) != sums:
                damaged, _ = min(actual.items() ^ sums.items())
                raise FormatError(f"{path} is damaged: the checksum of {damaged} does not match.")
            return Contents(program, code, copies)
    except safetensors.SafetensorError as error:
        if _MARK.encode() in start:
            raise FormatError(f"{path} is truncated or damaged: {error}.") from None
        raise FormatError(f"{path} is not a saved firesteel program, or its start is damaged.") from None


def _check_version(path: str, version: str | None) -> None:
    if version is None:
        raise FormatError(f"{path} is a safetensors file, but not a saved firesteel program.")
    if not version.isdecimal() or int(version) < 1:
        raise FormatError(f"{path} is damaged: its format version is {version!r}.")
    if int(version) > VERSION:
        raise FormatError(f"{path} has format {version}, and this firesteel reads up to {VERSION}. Upgrade firesteel.")


def _bytes(tensor: torch.Tensor) -> bytes:
    return tensor.flatten().view(torch.uint8).numpy().tobytes()


def _weight_sums(weights: Mapping[str, torch.Tensor]) -> dict[str, int]:
    sums = dict.fromkeys(weights, 0)

    def compute(name: str, x: torch.Tensor) -> None:
        sums[name] = zlib.crc32((ctypes.c_char * x.nbytes).from_address(torch_private.read_address(x)))

    run_jobs((partial(compute, name, x) for name, x in weights.items() if x.nbytes), torch.get_num_threads())
    return sums


def _checksum(parts: Mapping[str, bytes]) -> str:
    digest = hashlib.sha256()
    for name, data in sorted(parts.items()):
        digest.update(name.encode() + b"\0" + len(data).to_bytes(8, "little") + data)
    return digest.hexdigest()
