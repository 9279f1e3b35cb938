"""What a compile server and its clients agree on.

A request is one job a line, as `ir.serial` writes it. The answer is `{"results": [...]}`, with an image or an
error for each line, or `{"error": ...}` under a status that refuses the whole request.
"""

from base64 import b64decode, b64encode
from typing import Any

from firesteel.build import cache
from firesteel.ir.image import Image

BUILD_PATH = "/build"
VERSION_HEADER = "Firesteel-Version"
REQUEST_JOBS = 512
REQUEST_BYTES = 4 << 20


def version() -> str:
    """A version that is equal between builds that compile equal jobs to equal code."""
    return cache.key_of("server")[:16]


def encode_result(result: Image | str) -> dict[str, Any]:
    if isinstance(result, str):
        return {"error": result}
    return {"code": b64encode(result.code).decode(), "entry": result.entry, "imports": result.imports}


def decode_result(data: dict[str, Any]) -> Image | str:
    if "error" in data:
        return str(data["error"])
    code, entry = b64decode(data["code"], validate=True), data["entry"]
    imports = tuple((offset, str(name)) for offset, name in data["imports"])
    spans = [(entry, 1), *((offset, 8) for offset, _ in imports)]
    if not all(type(start) is int and 0 <= start <= len(code) - size for start, size in spans):
        raise ValueError("an image points outside its code")
    return Image(code, entry, imports)
