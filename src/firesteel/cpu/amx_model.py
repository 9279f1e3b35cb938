"""AMX's tile instructions in ordinary code, after the pseudocode in Intel's manual, for tests on any CPU."""

from firesteel.cpu.amx import ROW_BYTES, TILE_ROWS, TileUnit
from firesteel.cpu.code import Code, Reg, constant
from firesteel.errors import BuildError
from firesteel.ir.target import AMX_MODEL, Target

_TILES = 8
_SIGN, _EXPONENT = -1 << 31, 0x7F800000


def tile_unit(code: Code, target: Target) -> TileUnit:
    return (ModelTileUnit if target.has(AMX_MODEL) else TileUnit)(code)


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise BuildError(f"AMX would fault: {complaint}")


class ModelTileUnit(TileUnit):
    """What would fault on the hardware is an error while the code is written."""

    def __init__(self, code: Code) -> None:
        super().__init__(code)
        self._shapes: list[tuple[int, int]] = []
        self._memory = code.allocate("i8", _TILES * TILE_ROWS * ROW_BYTES)

    def configure(self, settings: bytes) -> None:
        _require(len(settings) == 64 and settings[0] == 1, "the palette is not 1")
        _require(not any(settings[1:16] + settings[32:48] + settings[56:]), "a reserved byte is set")
        self._shapes = [
            (settings[48 + at], settings[16 + 2 * at] + 256 * settings[17 + 2 * at]) for at in range(_TILES)
        ]
        for tile, (rows, width) in enumerate(self._shapes):
            _require(rows <= TILE_ROWS and width <= ROW_BYTES, f"tile {tile} is too large")
            _require(bool(rows) == bool(width), f"tile {tile} is empty one way only")
            if rows:
                self.zero(tile)

    def release(self) -> None:
        self._shapes = []

    def zero(self, tile: int) -> None:
        rows, words = self._shape(tile)
        with self.code.loop(0, rows) as row:
            self.code.store(self._row(tile, row.counter), constant(0, "i32", words))

    def load(self, tile: int, pointer: Reg, stride: Reg, streaming: bool = False) -> None:
        code, (rows, words) = self.code, self._shape(tile)
        with code.loop(0, rows) as row:
            source = code.offset(pointer, "i8", code.binary("mul", row.counter, stride))
            code.store(self._row(tile, row.counter), code.load(source, "i32", words))

    def store(self, tile: int, pointer: Reg, stride: Reg) -> None:
        code, (rows, words) = self.code, self._shape(tile)
        with code.loop(0, rows) as row:
            goal = code.offset(pointer, "i8", code.binary("mul", row.counter, stride))
            code.store(goal, code.load(self._row(tile, row.counter), "i32", words))

    def multiply(self, sums: int, left: int, right: int) -> None:
        """The even and the odd steps are summed apart from zero, then added together, and then to `sums`."""
        code, (rows, pairs, columns) = self.code, self._product_shape(sums, left, right)
        with code.loop(0, rows) as row:
            with code.loop(0, pairs, [constant(0, "float", columns)] * 2) as pair:
                a = code.load(code.offset(self._row(left, row.counter), "i32", pair.counter), "i32")
                b = code.load(self._row(right, pair.counter), "i32", columns)
                halves = zip(self._halves(code.splat(a, columns)), self._halves(b), pair.carried, strict=True)
                pair.carried = [self._flushed(code.intrinsic("fma", *operands)) for operands in halves]
            place, both = self._row(sums, row.counter), self._flushed(code.binary("fadd", *pair.carried))
            total = code.binary("fadd", self._flushed(code.load(place, "float", columns)), both)
            code.store(place, self._flushed(total))

    def multiply_bytes(self, sums: int, left: int, right: int, signed_left: bool = False) -> None:
        code, (rows, steps, columns) = self.code, self._product_shape(sums, left, right)
        with code.loop(0, rows) as row, code.loop(0, steps) as step:
            a = code.load(code.offset(self._row(left, row.counter), "i32", step.counter), "i32")
            b = code.load(self._row(right, step.counter), "i32", columns)
            total = code.load(place := self._row(sums, row.counter), "i32", columns)
            a, b = (a, b) if signed_left else (b, a)
            for shift in range(0, 32, 8):
                signed = code.binary("ashr", code.binary("shl", a, shift), 24)
                unsigned = code.binary("lshr", code.binary("shl", b, shift), 24)
                total = code.binary("add", total, code.binary("mul", signed, unsigned))
            code.store(place, total)

    def _product_shape(self, sums: int, left: int, right: int) -> tuple[int, int, int]:
        """The rows, the words in each row of `left`, and the columns."""
        (rows, columns), words = self._shape(sums), self._shape(left)[1]
        _require(len({sums, left, right}) == 3, "a product names one tile twice")
        _require(self._shape(left)[0] == rows and self._shape(right) == (words, columns), "the shapes do not fit")
        return rows, words, columns

    def _shape(self, tile: int) -> tuple[int, int]:
        """Its rows, and the 32-bit words in each."""
        _require(0 <= tile < len(self._shapes) and self._shapes[tile][0] > 0, f"tile {tile} is not configured")
        rows, width = self._shapes[tile]
        _require(width % 4 == 0, f"a row of tile {tile} is not whole words")
        return rows, width // 4

    def _row(self, tile: int, row: Reg) -> Reg:
        number = self.code.binary("add", row, tile * TILE_ROWS)
        return self.code.offset(self._memory, "i8", self.code.binary("mul", number, ROW_BYTES))

    def _halves(self, pairs: Reg) -> list[Reg]:
        halves = self.code.binary("shl", pairs, 16), self.code.binary("and", pairs, -1 << 16)
        return [self._flushed(self.code.reinterpret(half, "float")) for half in halves]

    def _flushed(self, x: Reg) -> Reg:
        """Zero for a subnormal number."""
        code, bits = self.code, self.code.reinterpret(x, "i32")
        is_tiny = code.compare("eq", code.binary("and", bits, _EXPONENT), 0)
        return code.reinterpret(code.select(is_tiny, code.binary("and", bits, _SIGN), bits), "float")
