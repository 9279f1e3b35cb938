"""The disk cache. An entry is one file, named by its key: a checksum and then the data.

Entries hold native code, so only files that the user owns and nobody else can write are believed.
No failure of the disk is an error: it only loses caching.
"""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from firesteel.ir.image import Image

DEFAULT_MEGABYTES = 512

_CHECKSUM_BYTES = 32
_BLOCK_BYTES = 4096
_SWEEPS_PER_FILL = 64
_PARTIAL = "partial-"


class Usage(NamedTuple):
    directory: str
    entries: int
    bytes: int
    limit_bytes: int


def directory() -> str:
    """Where firesteel keeps everything that it puts on disk."""
    chosen = os.environ.get("FIRESTEEL_CACHE_DIR")
    if chosen:
        return os.path.abspath(os.path.expanduser(chosen))
    import platformdirs

    return platformdirs.user_cache_dir("firesteel")


def limit_bytes() -> int:
    text = os.environ.get("FIRESTEEL_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise ValueError(f"FIRESTEEL_CACHE_MB={text} is not valid. Give a whole number of megabytes.")
    return int(text) << 20


def key_of(*parts: str) -> str:
    """A key that changes with any of `parts`, with firesteel's source, and with llvmlite's version."""
    digest = hashlib.sha256(_fingerprint())
    for part in parts:
        data = part.encode(errors="surrogatepass")
        digest.update(len(data).to_bytes(8, "little") + data)
    return digest.hexdigest()


def fetch(key: str) -> bytes | None:
    try:
        with open(os.path.join(_entries_folder(), key), "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                return None
            content = file.readall()
            with suppress(OSError):
                os.utime(file.fileno())  # eviction goes by the time of the last use
    except OSError:
        return None
    data = content[_CHECKSUM_BYTES:]
    return data if content[:_CHECKSUM_BYTES] == _checksum(key, data) else None


def store(key: str, data: bytes) -> None:
    folder, limit, checksum = _entries_folder(), limit_bytes(), _checksum(key, data)
    size = _on_disk(len(checksum) + len(data))
    if size > limit:
        return
    with suppress(OSError):
        if not os.path.isdir(folder):
            os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
            os.makedirs(folder, 0o700, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(prefix=_PARTIAL, dir=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(checksum + data)
            os.replace(partial, os.path.join(folder, key))
        except BaseException:
            os.unlink(partial)
            raise
    # A sweep lists every entry, so a write starts one only by a chance in proportion to its size.
    # The checksum is the source of randomness, so processes need no shared counter.
    if int.from_bytes(checksum[:8]) % limit < size * _SWEEPS_PER_FILL:
        _shrink_to(limit * 3 // 4)


def usage() -> Usage:
    sizes = [size for _, size, _ in _entries()]
    return Usage(directory(), len(sizes), sum(sizes), limit_bytes())


def clear() -> None:
    """Remove every entry, and no other file."""
    _shrink_to(-1)


def pack(images: Sequence[Image]) -> bytes:
    header = json.dumps([[len(image.code), image.entry, image.imports] for image in images])
    return b"".join([header.encode(), b"\n", *(image.code for image in images)])


def unpack(data: bytes) -> list[Image]:
    at = data.index(b"\n") + 1
    images = []
    for size, entry, imports in json.loads(data[:at]):
        images.append(Image(data[at : at + size], entry, tuple((offset, name) for offset, name in imports)))
        at += size
    return images


def _entries_folder() -> str:
    return os.path.join(directory(), "entries")


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _on_disk(size: int) -> int:
    return size + -size % _BLOCK_BYTES


def _entries() -> Iterator[tuple[int, int, str]]:
    """The time of last use, the size and the path of each entry, and of what a killed writer left."""
    ours = re.compile(f"[0-9a-f]{{64}}|{_PARTIAL}.*")
    with suppress(OSError), os.scandir(_entries_folder()) as listing:
        for file in listing:
            with suppress(OSError):  # another process may have removed it
                if ours.fullmatch(file.name):
                    status = file.stat()
                    yield status.st_mtime_ns, _on_disk(status.st_size), file.path


def _shrink_to(size: int) -> None:
    entries = sorted(_entries())
    total = sum(entry_size for _, entry_size, _ in entries)
    for _, entry_size, path in entries:
        if total <= size:
            break
        with suppress(OSError):
            os.unlink(path)
        total -= entry_size


@cache
def _fingerprint() -> bytes:
    digest = source_digest(os.path.dirname(os.path.dirname(__file__)))
    with suppress(ImportError):  # a GPU needs none
        import llvmlite  # its version alone: LLVM loads with llvmlite.binding

        digest += llvmlite.__version__.encode()
    return digest


def source_digest(package: str) -> bytes:
    """A hash of the names and contents of the Python files under `package`, wherever that lies."""
    digest = hashlib.sha256()
    for folder, subfolders, names in os.walk(package):
        subfolders[:] = sorted(name for name in subfolders if name != "__pycache__")
        for path in sorted(f"{folder}/{name}" for name in names if name.endswith(".py")):
            with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
                digest.update(os.fsencode(path[len(package) :]) + b"\0" + file.readall() + b"\0")
    return digest.digest()
