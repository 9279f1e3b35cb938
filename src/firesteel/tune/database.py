"""What tuning measured and chose, in one SQLite file.

Each operation opens the file and commits by itself, so a killed tuner loses nothing, and threads, forks
and other tuners need no care. Every compile imports this module, which therefore loads little.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from firesteel.backends import backend_of
from firesteel.build import cache
from firesteel.errors import FiresteelError
from firesteel.ir import serial
from firesteel.ir.kernel import Kernel
from firesteel.ir.schedule import Schedule
from firesteel.ir.target import Target
from firesteel.tune.records import decode, encode

if TYPE_CHECKING:
    import sqlite3

    from firesteel.tune.trials import Outcome

VERSION = 1

_APPLICATION_ID = int.from_bytes(b"FSTL")
_LOCK_SECONDS = 30
_KEY = "kernel, cpu, threads, winograd"  # without Winograd, a kernel has another default to beat
_KEY_COLUMNS = "kernel TEXT NOT NULL, cpu TEXT NOT NULL, threads INTEGER NOT NULL, winograd INTEGER NOT NULL"
_MATCHES = f"({_KEY}) = (?, ?, ?, ?)"
_SCHEMA = (
    f"""CREATE TABLE trials ({_KEY_COLUMNS}, schedule TEXT NOT NULL, outcome TEXT NOT NULL, at INTEGER NOT NULL,
        UNIQUE ({_KEY}, at))""",
    f"CREATE TABLE choices ({_KEY_COLUMNS}, schedule TEXT, at INTEGER NOT NULL, PRIMARY KEY ({_KEY}))",
    f"CREATE TABLE settled ({_KEY_COLUMNS}, search_space INTEGER NOT NULL, PRIMARY KEY ({_KEY}, search_space))",
    "CREATE TABLE revision (token TEXT NOT NULL)",
    "INSERT INTO revision VALUES ('')",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)
_ADD_TRIAL = "INSERT OR IGNORE INTO trials VALUES (?, ?, ?, ?, ?, ?, ?)"
_ADD_SETTLED = "INSERT OR IGNORE INTO settled VALUES (?, ?, ?, ?, ?)"

_Key = tuple[str, str, int, bool]


class DatabaseError(FiresteelError):
    """The tuning database cannot be read or written."""


class Holdings(NamedTuple):
    """What a database has for one kind of machine."""

    cpu: str
    threads: int
    kernels: int
    improved: int
    trials: int


def default_path() -> str:
    """Beside the cache's entries and not among them, so that clearing and eviction leave it alone."""
    return os.environ.get("FIRESTEEL_DATABASE") or os.path.join(cache.directory(), "tuning.sqlite")


def cpu_model(target: Target) -> str:
    """Processors with one design, instruction set and cache sizes want the same schedules."""
    if target.is_gpu:
        parts = target.tune, target.cpu + target.features.replace(",", ""), f"shared={target.l1_bytes >> 10}K"
        return " ".join(filter(None, parts))
    caches = f"L1={target.l1_bytes >> 10}K L2={target.l2_bytes >> 10}K"
    features = target.without_tiles().features  # the design implies them, and the system may withhold them
    return " ".join(part for part in (target.tune, target.name + features, caches) if part)


class Database:
    """Only writing creates the file."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = os.path.abspath(os.path.expanduser(default_path() if path is None else path))

    def add(self, kernel: Kernel, target: Target, schedule: Schedule, outcome: "Outcome") -> None:
        row = *_key(kernel, target), encode(schedule), outcome.to_json(), time.time_ns()
        with self._writing() as connection:
            connection.execute(_ADD_TRIAL, row)

    def trials(self, kernel: Kernel, target: Target) -> list[tuple[Schedule, "Outcome"]]:
        """Oldest first, failures included."""
        rows = self._read(f"SELECT schedule, outcome FROM trials WHERE {_MATCHES} ORDER BY at", _key(kernel, target))
        decoded = [(decode(schedule), _outcome(outcome)) for schedule, outcome in rows]
        return [(schedule, outcome) for schedule, outcome in decoded if schedule and outcome]

    def choose(self, kernel: Kernel, target: Target, schedule: Schedule | None) -> None:
        """Have compiles use `schedule`, or with None the default."""
        with self._writing() as connection:
            _set_choice(connection, _key(kernel, target), encode(schedule) if schedule else None, time.time_ns())

    def chosen(self, kernel: Kernel, target: Target) -> Schedule | None:
        """A choice that was made with Winograd allowed also serves without, unless it is Winograd."""
        query = f"SELECT schedule FROM choices WHERE ({_KEY}) >= (?, ?, ?, ?) AND ({_KEY}) <= (?, ?, ?, 1)"
        key = _key(kernel, target)
        rows = self._read(f"{query} ORDER BY winograd", (*key, *key[:3]))
        schedule = decode(rows[0][0]) if rows else None
        return schedule if schedule and backend_of(target).accepts(kernel, schedule) else None

    def choose_bands(self, program: str, target: Target) -> None:
        """Have compiles of the program with this fingerprint use the target's size of bands."""
        record = json.dumps({"band_percent": target.band_percent})
        with self._writing() as connection:
            _set_choice(connection, _program_key(program, target), record, time.time_ns())

    def with_chosen_bands(self, program: str, target: Target) -> Target:
        query = (
            f"SELECT json_extract(schedule, '$.band_percent') FROM choices WHERE {_MATCHES} AND json_valid(schedule)"
        )
        rows = self._read(query, _program_key(program, target))
        return replace(target, band_percent=rows[0][0]) if rows and rows[0][0] in range(1000) else target

    def settle(self, kernel: Kernel, target: Target, search_space: int) -> None:
        """Note that the search of this space is finished."""
        with self._writing() as connection:
            connection.execute(_ADD_SETTLED, (*_key(kernel, target), search_space))

    def is_settled(self, kernel: Kernel, target: Target, search_space: int) -> bool:
        query = f"SELECT 1 FROM settled WHERE {_MATCHES} AND search_space >= ?"
        return bool(self._read(query, (*_key(kernel, target), search_space)))

    def revision(self) -> str:
        """Text that changes whenever a choice does, and is empty until there is one."""
        return "".join(str(token) for (token,) in self._read("SELECT token FROM revision"))

    def holdings(self) -> list[Holdings]:
        rows = self._read(
            """SELECT cpu, threads, count(DISTINCT kernel), count(DISTINCT won), sum(tried) FROM (
                SELECT cpu, threads, kernel, NULL AS won, 1 AS tried FROM trials UNION ALL
                SELECT cpu, threads, kernel, CASE WHEN schedule NOTNULL THEN kernel END, 0 FROM choices
                WHERE kernel NOT LIKE 'program %'
            ) GROUP BY cpu, threads ORDER BY cpu, threads"""
        )
        return [Holdings(*row) for row in rows]

    def check(self, *, writable: bool = False) -> None:
        """Raise now what might otherwise be raised in the middle of long work."""
        if self._read("PRAGMA quick_check(1)") not in ([], [("ok",)]):
            raise self._damaged("its pages are inconsistent")
        if writable:
            with self._writing() as connection:
                connection.execute(f"PRAGMA user_version = {VERSION}")

    def merge(self, other: "Database") -> None:
        """Add all that `other` has. Of two choices for one kernel, the later stands."""
        if not os.path.exists(other.path):
            raise DatabaseError(f"There is no tuning database at {other.path}.")
        other.check()
        # In this order, a tuner that is writing `other` cannot leave a kernel settled without its records.
        settled, choices, trials = (other._read(f"SELECT * FROM {name}") for name in ("settled", "choices", "trials"))
        with self._writing() as connection:
            connection.executemany(_ADD_TRIAL, trials)
            connection.executemany(_ADD_SETTLED, settled)
            for *key, schedule, at in choices:
                if not connection.execute(f"SELECT 1 FROM choices WHERE {_MATCHES} AND at >= ?", (*key, at)).fetchall():
                    _set_choice(connection, tuple(key), schedule, at)

    def _read(self, query: str, parameters: tuple[Any, ...] = ()) -> list[Any]:
        if not os.path.exists(self.path):
            return []
        with self._transaction("DEFERRED") as connection:
            return connection.execute(query, parameters).fetchall() if self._has_tables(connection) else []

    @contextmanager
    def _writing(self) -> Iterator["sqlite3.Connection"]:
        try:
            os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
        except OSError as error:
            raise DatabaseError(f"Cannot create the tuning database {self.path}: {error.strerror}.") from None
        with self._transaction("IMMEDIATE") as connection:
            if not self._has_tables(connection):
                for statement in _SCHEMA:
                    connection.execute(statement)
            yield connection

    @contextmanager
    def _transaction(self, kind: str) -> Iterator["sqlite3.Connection"]:
        import sqlite3

        try:
            with closing(sqlite3.connect(self.path, timeout=_LOCK_SECONDS, isolation_level=None)) as connection:
                connection.execute(f"BEGIN {kind}")
                yield connection
                connection.execute("COMMIT")
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
            if code == sqlite3.SQLITE_NOTADB:
                raise self._foreign() from None
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_ERROR):
                raise self._damaged(str(error)) from None
            raise DatabaseError(f"Cannot use the tuning database {self.path}: {error}.") from None

    def _has_tables(self, connection: "sqlite3.Connection") -> bool:
        owner, version, tables = (
            connection.execute(query).fetchone()[0]
            for query in ("PRAGMA application_id", "PRAGMA user_version", "SELECT count(*) FROM sqlite_master")
        )
        if (owner, version, tables) == (0, 0, 0):
            return False
        if owner != _APPLICATION_ID:
            raise self._foreign()
        if version > VERSION:
            raise DatabaseError(
                f"The tuning database {self.path} has format {version}, and this firesteel reads up to {VERSION}. "
                "Upgrade firesteel, or name another file."
            )
        return True

    def _foreign(self) -> DatabaseError:
        return DatabaseError(f"{self.path} is not a firesteel tuning database. Move it away, or name another file.")

    def _damaged(self, how: str) -> DatabaseError:
        return DatabaseError(f"The tuning database {self.path} is damaged ({how}). Delete it, and tune again.")


def _set_choice(connection: "sqlite3.Connection", key: tuple[Any, ...], schedule: str | None, at: int) -> None:
    before = connection.execute(f"SELECT schedule FROM choices WHERE {_MATCHES}", key).fetchone()
    connection.execute("REPLACE INTO choices VALUES (?, ?, ?, ?, ?, ?)", (*key, schedule, at))
    allows_winograd = key[-1]  # without Winograd, even a first choice of the default may override one with it
    if (schedule,) != before and (schedule or before or not allows_winograd):
        connection.execute("UPDATE revision SET token = lower(hex(randomblob(16)))")


def _key(kernel: Kernel, target: Target) -> _Key:
    return _digest(kernel), cpu_model(target), target.threads, target.winograd


def _program_key(program: str, target: Target) -> _Key:
    return (
        "program " + hashlib.sha256(program.encode()).hexdigest()[:32],
        cpu_model(target),
        target.threads,
        target.winograd,
    )


@lru_cache(maxsize=64)
def _digest(kernel: Kernel) -> str:
    return hashlib.sha256(serial.dumps(kernel).encode()).hexdigest()[:32]


def _outcome(text: str) -> "Outcome | None":
    """None for a record with a field that this release does not have."""
    from firesteel.tune.trials import Outcome

    try:
        return Outcome.from_json(text)
    except (ValueError, TypeError):
        return None
