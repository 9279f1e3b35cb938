"""A CSV file as a program or a spreadsheet saved it: its rows by column name, and its way of writing numbers."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

_SEPARATORS = ",;\t|"
_END = "\uffff"  # a Unicode noncharacter, so no file has it
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .ods; .xls
_ALIASES = {"model": "name", "model_name": "name", "device": "dev"}
_NUMBERS = {
    mark: re.compile(
        rf"\+?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group} '\u2019]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?"
    )
    for mark, group in ((".", ","), (",", "."))
}


class ResultsError(ValueError):
    """A result file cannot be read, or two of them cannot be compared."""


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]


@dataclass(frozen=True)
class Sheet:
    separator: str
    columns: frozenset[str]
    rows: list[Row]


def read_sheet(path: Path, known: Collection[str]) -> Sheet:
    """The `known` columns of the rows under the header, which is the first line with a `name` cell and another."""
    text = _text(path)
    for separator in _SEPARATORS:
        header: list[str] = []
        columns: set[str] = set()
        rows = []
        try:
            for line, cells in _lines(text, separator):
                names = [_column(cell) for cell in cells]
                if "name" in names and len(set(names).intersection(known)) > 1:  # joined files repeat the header
                    header = names
                    columns.update(name for name in names if name in known)
                    if twice := [name for name in known if names.count(name) > 1]:
                        raise ResultsError(f"{path}, line {line}: the column {twice[0]} appears twice. Remove one.")
                elif header and any(cells[len(header) :]):
                    raise ResultsError(
                        f"{path}, line {line}: {len(cells)} cells under a header of {len(header)}. "
                        f"Put quotes around a name or a number that has {separator!r} in it."
                    )
                elif header and any(cells):
                    rows.append(Row(line, {name: x for name, x in zip(header, cells, strict=False) if name in known}))
        except csv.Error as error:
            if header:
                line = rows[-1].line if rows else 1
                raise ResultsError(f"{path} is not valid CSV after line {line}: {error}. Check its quotes.") from None
        if header:
            return Sheet(separator, frozenset(columns), rows)
    raise ResultsError(
        f"{path} has no header with the column name and one such as speedup, abs_latency or accuracy, "
        "separated by commas, semicolons, tabs or bars."
    )


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ResultsError(f"Cannot read {path}: {error.strerror}.") from None
    if data.startswith(_WORKBOOKS):
        raise ResultsError(f"{path} is a spreadsheet's workbook or an archive. Save the sheet as CSV.")
    if not data.strip():
        raise ResultsError(f"{path} is empty.")
    try:
        return unicodedata.normalize("NFC", data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ResultsError(f'{path} is not text in UTF-8. Save the sheet as "CSV UTF-8".') from None


def _lines(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    # An open quote swallows the rows after it, which would pass for missing models. It swallows this last line too.
    reader = csv.reader(io.StringIO(f"{text}\n{_END}", newline=None), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if cells == [_END]:
            return
        if cells and cells[-1].endswith(_END):
            raise csv.Error("a quote is never closed")
        yield reader.line_num, [" ".join(cell.replace("\ufeff", "").split()) for cell in cells]


def _column(cell: str) -> str:
    name = re.sub(r"[\W_]+", "_", cell.casefold()).strip("_")
    name = re.sub(r"(?<=^abs_latency)_ms$|(?<=^eager_latency)_ms$|(?<=^compilation_latency)_s$|(?<=_mem)_gb$", "", name)
    return _ALIASES.get(name, name)


def number(text: str, mark: str) -> float | None:
    """The value of lower-case `text` if `mark` is the decimal mark, or None if it is then no number."""
    if not _NUMBERS[mark].fullmatch(text):
        return None
    return float(re.sub(rf"[^\d{mark}e+-]", "", text).replace(",", "."))


def decimal_mark(path: Path, separator: str, cells: Iterable[tuple[int, str]]) -> str:
    """One mark holds for a whole file. A cell such as 0,5 settles it, and one such as 1,234 does not."""
    proofs: dict[str, str] = {}
    doubt = None
    for line, text in cells:
        values = {mark: value for mark in _NUMBERS if (value := number(text, mark)) is not None}
        if len(values) == 1:
            proofs.setdefault(next(iter(values)), f"{text} on line {line}")
        elif len(set(values.values())) == 2 and ("," in text or separator == ";"):
            doubt = doubt or (line, text)
    if len(proofs) == 2:
        raise ResultsError(f"{path} mixes decimal points ({proofs['.']}) and commas ({proofs[',']}). Use one of them.")
    if doubt and not proofs:
        raise ResultsError(
            f"{path}, line {doubt[0]}: {doubt[1]} may have a decimal mark or a thousands separator. "
            "Save the numbers with more decimals, or with no thousands separator and commas between cells."
        )
    return next(iter(proofs), ".")
