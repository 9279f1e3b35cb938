import json
import os
import shutil
import sqlite3
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import firesteel
from firesteel.cli import main
from firesteel.cpu.algorithms import Loops, Matmul
from firesteel.driver import pipeline
from firesteel.ir.dtypes import F32
from firesteel.ir.index import var
from firesteel.ir.kernel import Kernel, Store
from firesteel.ir.scalar import load
from firesteel.ir.target import TARGETS
from firesteel.tune import records
from firesteel.tune.database import Database, DatabaseError
from firesteel.tune.trials import Outcome

VERSION_1 = Path(__file__).with_name("version_1.sqlite")
FAST = Outcome(1e-3, reference_seconds=2e-3)
TARGET, SCHEDULE = replace(TARGETS["avx2"], threads=2), Loops(16, vector_axis=0)


def doubling(size):
    at = var("i", size)
    return Kernel((at,), (Store(1, at, load(0, F32, at) * 2),), (F32, F32))


KERNEL = doubling(64)


@pytest.fixture
def database(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_DATABASE", str(tmp_path / "tuning.sqlite"))
    return Database()


@pytest.fixture
def planned(monkeypatch):
    """Compiles a model and checks it, and gives the target, kernel and schedule, or None for a cached plan."""

    def planned(model, x, **options):
        seen, build = [None], pipeline.building

        def watching(plan, target, *rest):
            seen.append((target, *plan.kernels[0]))
            return build(plan, target, *rest)

        with monkeypatch.context() as patch, torch.no_grad():
            patch.setattr(pipeline, "building", watching)
            torch.testing.assert_close(firesteel.compile(model, **options)(x), model(x), rtol=1e-3, atol=1e-3)
        return seen[-1]

    return planned


@pytest.fixture
def linear(database, planned, monkeypatch, tmp_path):
    """A model, its input, and its target, kernel and default schedule."""
    database.choose(KERNEL, TARGET, SCHEDULE)  # a fresh revision, so that no plan is in the cache
    model, x = torch.nn.Linear(96, 64), torch.randn(24, 96)
    return model, x, *planned(model, x)


def edit(database, statement, *parameters):
    with closing(sqlite3.connect(database.path)) as connection, connection:
        connection.execute(statement, parameters)


def contents(database):
    with closing(sqlite3.connect(database.path)) as connection:
        tables = ("trials", "choices", "settled")
        return [set(connection.execute(f"SELECT * FROM {name}")) for name in tables]


def firesteel_database(*words):
    return CliRunner().invoke(main, ["database", *map(str, words)])


def test_records_are_kept_apart_by_kernel_cpu_and_threads(database):
    database.add(KERNEL, TARGET, SCHEDULE, FAST)
    database.add(KERNEL, TARGET, Loops(), Outcome(None, "crashed", "SIGSEGV"))
    database.choose(KERNEL, TARGET, SCHEDULE)
    database.settle(KERNEL, TARGET, 2)
    again = Database()
    assert again.trials(KERNEL, TARGET) == [(SCHEDULE, FAST), (Loops(), Outcome(None, "crashed", "SIGSEGV"))]
    assert again.chosen(KERNEL, TARGET) == SCHEDULE
    assert [again.is_settled(KERNEL, TARGET, space) for space in (1, 2, 3)] == [True, True, False]
    others = [replace(TARGET, **change) for change in ({"threads": 3}, {"tune": "znver2"}, {"l2_bytes": 1 << 21})]
    for key in [(doubling(65), TARGET), *((KERNEL, other) for other in others)]:
        assert (again.trials(*key), again.chosen(*key), again.is_settled(*key, 1)) == ([], None, False)


def test_the_revision_changes_with_the_choices_alone(database):
    database.add(KERNEL, TARGET, SCHEDULE, FAST)
    database.choose(KERNEL, TARGET, None)
    revisions = [database.revision()]
    for schedule in (SCHEDULE, SCHEDULE, None):
        database.choose(KERNEL, TARGET, schedule)
        revisions.append(database.revision())
    assert revisions[0] == "" and revisions[1] == revisions[2] and len(set(revisions)) == 3


def test_without_a_database_nothing_is_created_or_loaded(database):
    script = (
        "import sys; from firesteel.tune.choices import Choices as C; print(C().revision, 'sqlite3' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False"]
    assert database.trials(KERNEL, TARGET) == [] and not os.path.exists(database.path)


def test_clearing_and_eviction_spare_the_database(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FIRESTEEL_CACHE_MB", "1")
    Database().choose(KERNEL, TARGET, SCHEDULE)
    for number in range(8):
        pipeline.cache.store(f"{number:064}", bytes(300_000))
    assert CliRunner().invoke(main, ["cache", "--clear"]).exit_code == 0
    assert Path(Database().path).parent == tmp_path and Database().chosen(KERNEL, TARGET) == SCHEDULE


def test_two_writers_create_and_share_a_file(database):
    def write(lanes):
        for rows in range(1, 21):
            Database().add(KERNEL, TARGET, Matmul(lanes=lanes, rows=rows), FAST)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, (4, 8)))
    assert len(set(database.trials(KERNEL, TARGET))) == 40


def test_a_compile_follows_each_choice_past_the_cache(database, linear, planned):
    model, x, target, kernel, default = linear
    assert planned(model, x) is None
    database.choose(kernel, target, tuned := replace(default, rows=2))
    assert planned(model, x)[2] == tuned != default
    assert planned(model, x) is None
    database.choose(kernel, target, None)
    assert planned(model, x)[2] == default


@pytest.mark.parametrize(
    "change",
    [{"algorithm": "strassen"}, {"algorithm": "sort"}, {"warp": 2}, {"rows": "6"}, {"lanes": 0}, {"vector_axis": 7}],
)
def test_a_record_that_this_release_cannot_use_is_passed_over(database, linear, planned, change):
    model, x, target, kernel, default = linear
    database.choose(kernel, target, default)
    edit(database, "UPDATE choices SET schedule = json_patch(schedule, ?)", json.dumps(change))
    assert planned(model, x)[2] == default


def test_a_choice_that_does_not_build_gives_way_to_the_default(database, linear, planned):
    model, x, target, kernel, default = linear
    database.choose(kernel, target, replace(default, stage_left=True, row_block=1 << 20))
    with pytest.warns(RuntimeWarning, match="did not build"):
        assert planned(model, x)[2] == default


def test_winograd_false_passes_over_winograd_alone(database, linear, planned):
    model, x = torch.nn.Conv2d(32, 32, 3, padding=1), torch.randn(1, 32, 24, 24)
    model = model.to(memory_format=torch.channels_last)
    x = x.contiguous(memory_format=torch.channels_last)
    target, kernel, winograd = planned(model, x)
    database.choose(kernel, target, winograd)
    without, _, direct = planned(model, x, winograd=False)
    assert (winograd.algorithm, direct.algorithm) == ("winograd", "matmul")
    database.choose(kernel, target, direct)
    assert database.chosen(kernel, without) == direct
    database.choose(kernel, without, replace(direct, rows=2))
    assert (database.chosen(kernel, target), database.chosen(kernel, without).rows) == (direct, 2)


def make_newer(database):
    shutil.copy(VERSION_1, database.path)
    edit(database, "PRAGMA user_version = 2")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (make_newer, "has format 2"),
        (lambda database: Path(database.path).write_bytes(VERSION_1.read_bytes()[:1000]), "is damaged"),
        (lambda database: Path(database.path).write_text("a shopping list\n" * 20), "not a firesteel tuning"),
        (lambda database: edit(database, "CREATE TABLE recipes (name)"), "not a firesteel tuning"),
    ],
)
def test_a_bad_file_stops_a_command_and_warns_a_compile_once(database, planned, spoil, message):
    spoil(database)
    before = Path(database.path).read_bytes()
    with pytest.raises(DatabaseError, match=message):
        database.add(KERNEL, TARGET, SCHEDULE, FAST)
    for words in (["database"], ["tune", "no_such_file.py:build"]):
        result = CliRunner().invoke(main, words)
        assert result.exit_code == 1 and message in result.stderr and database.path in result.stderr
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        planned(lambda x: (x @ x).softmax(0) @ x, torch.randn(8, 8))
    assert [message in str(warning.message) for warning in caught] == [True]
    assert Path(database.path).read_bytes() == before


def test_merging_is_idempotent_and_the_later_choice_stands(tmp_path):
    a, b, exported = (Database(tmp_path / name) for name in ("a", "b", "exported"))
    for database, schedule in ((a, Loops()), (b, SCHEDULE)):
        database.add(KERNEL, TARGET, schedule, FAST)
        database.choose(KERNEL, TARGET, schedule)
    b.settle(KERNEL, TARGET, 1)
    assert firesteel_database("--database", a.path, "--merge", b.path, "--export", exported.path).exit_code == 0
    assert (
        a.chosen(KERNEL, TARGET) == SCHEDULE and a.is_settled(KERNEL, TARGET, 1) and len(a.trials(KERNEL, TARGET)) == 2
    )
    before = contents(a), a.revision()
    b.merge(exported)
    for other in (a, b, exported):
        a.merge(other)
    assert (contents(a), a.revision()) == before and contents(b) == contents(exported) == contents(a)


@pytest.mark.parametrize("words", [["--merge", "missing"], ["--database", "missing"], ["--export", "out"]])
def test_a_missing_database_is_the_users_mistake(database, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    assert firesteel_database(*words).exit_code == 2 and not os.listdir(tmp_path)


def test_a_file_of_format_1_is_read(database):
    shutil.copy(VERSION_1, database.path)
    assert database.chosen(KERNEL, TARGET) == SCHEDULE and database.is_settled(KERNEL, TARGET, 1)
    assert database.trials(KERNEL, TARGET) == [(SCHEDULE, FAST), (Loops(), Outcome(None, "hung", "no answer"))]
    (machine,) = json.loads(firesteel_database("--json").stdout)["machines"]
    assert machine == {"cpu": "avx2 L1=32K L2=512K", "threads": 2, "kernels": 1, "improved": 1, "trials": 2}
    assert "avx2 L1=32K L2=512K" in firesteel_database().stdout


def test_records_of_format_1_are_read_for_every_algorithm():
    lines = VERSION_1.with_name("schedules_1.jsonl").read_text().splitlines()
    for record, schedule in zip(map(json.loads, lines), map(records.decode, lines), strict=True):
        assert schedule.algorithm == record.pop("algorithm", "loops")
        assert (getattr(schedule, "instruction", "") == "dpbf16ps") == record.pop("paired", False)
        assert all(getattr(schedule, name, value) == value for name, value in record.items())
        assert records.decode(records.encode(schedule)) == schedule
