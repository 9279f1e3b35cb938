"""The file of weights: a header, the state, and then what kernels only read, all as they read it."""

import hashlib
import struct
from typing import BinaryIO

from firesteel.export import abi
from firesteel.ir.bytecode import SLACK

_ALIGNMENT = 64


class WeightsFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._digest = file, hashlib.sha256()
        self._offsets: dict[bytes, int] = {}
        self.state_bytes = 0
        file.write(bytes(8 * abi.HEADER_WORDS))

    def add_state(self, content: memoryview) -> int:
        """The offset of memory that calls write. All of that comes before any weight."""
        assert not self._offsets
        offset = self._write(content, hashlib.sha256(content).digest())
        self.state_bytes = self._file.tell()
        return offset

    def add(self, content: memoryview) -> int:
        """The offset of a weight. Equal ones are stored once."""
        if (digest := hashlib.sha256(content).digest()) not in self._offsets:
            self._offsets[digest] = self._write(content, digest)
        return self._offsets[digest]

    def _write(self, content: memoryview, digest: bytes) -> int:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset = self._file.tell()
        self._file.write(content)
        self._digest.update(digest)
        return offset

    def finish(self) -> list[int]:
        """The words of the header, which the library keeps a copy of."""
        self._file.write(bytes(SLACK))
        header = abi.WEIGHTS_MARK + struct.pack("<qq", abi.WEIGHTS_VERSION, self._file.tell()) + self._digest.digest()
        self._file.seek(0)
        self._file.write(header)
        return list(struct.unpack(f"<{abi.HEADER_WORDS}q", header))
