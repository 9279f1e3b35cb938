import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from firesteel.bench import bisection
from firesteel.bench.bisection import DoesNotRun, measurer
from firesteel.bench.runner import Settings
from firesteel.cli import main

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *identity, *arguments], text=True).strip()


def stated_costs(baseline, tree):
    """Microseconds as each commit states them, on a machine whose speed swings."""
    costs = [(where / "cost").read_text().split()[0] for where in (baseline, tree)]
    for where, cost in zip((baseline, tree), costs, strict=True):
        if cost == "broken":
            raise DoesNotRun(where, "it is broken")
        if cost == "interrupt":
            raise KeyboardInterrupt
    return [(speed * float(costs[0]) * 1e-6, speed * float(costs[1]) * 1e-6) for speed in (1, 2, 1, 3, 1, 2)]


@pytest.fixture
def history(tmp_path, monkeypatch):
    """Makes a commit for each cost."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.setattr(bisection, "measurer", lambda *_: stated_costs)

    def make(*costs):
        git("init", "-q", "-b", "main")
        for number, cost in enumerate(costs):
            Path("cost").write_text(f"{cost} {number}")
            git("add", ".")
            git("commit", "-qm", f"Change {number}")
        git("tag", "first", f"HEAD~{len(costs) - 1}")
        return git("rev-list", "--reverse", "HEAD").split()

    return make


def bisect(revisions="first main"):
    return CliRunner().invoke(main, ["bisect", *revisions.split(), "m.py:f", "--json"], catch_exceptions=False)


@pytest.mark.parametrize("planted", [1, 11, 16])
def test_four_microseconds_are_found_among_sixteen_commits(history, planted):
    commits = history(*["broken" if n == 8 else 20 + 4 * (n >= planted) for n in range(17)])
    found = json.loads(bisect().stdout)
    assert found["first_bad"] == commits[planted]
    assert [step["commit"] for step in found["steps"] if step["verdict"] == "skip"] == [commits[8]]


def test_the_manuals_transcript(history):
    """Hashes, times and the error's text differ between runs, and git's choice of commits depends on the hashes."""

    def masked(text):
        *steps, last = re.sub(r"(?m)^[0-9a-f]{10}| +[-+]?[\d.]+ us|\(.*\)", "*", text).splitlines()
        return {re.sub(r"\d+$", "", step) for step in steps}, last

    manual = (Path(__file__).parents[2] / "docs" / "benchmarking.md").read_text()
    command, shown = re.search(r"\$ firesteel (bisect .*?)\n(.*?)```", manual, re.S).groups()
    history(*["broken" if n == 8 else 1 + 4 * (n >= 11) for n in range(17)])
    assert masked(CliRunner().invoke(main, command.split()).stdout) == masked(shown)


def test_neighbours_need_no_search(history):
    commits = history(20, 24)
    assert json.loads(bisect().stdout)["first_bad"] == commits[1]


def test_skipped_commits_that_hide_the_culprit_are_all_named(history):
    commits = history(20, 20, "broken", 24, 24)
    done = bisect()
    assert done.exit_code == 1 and set(json.loads(done.stdout)["suspects"]) == set(commits[2:4])


@pytest.mark.parametrize(("middle", "status"), [(24, 0), ("interrupt", 130)])
def test_the_users_repository_stays_as_it_was(history, middle, status):
    history(20, 20, middle, 24, 24)
    Path("cost").write_text("stashed")
    git("stash", "-q")
    git("bisect", "start", "main", "first")
    Path("cost").write_text("staged")
    git("add", "cost")
    Path("cost").write_text("edited")
    Path("untracked").write_text("mine")

    def state():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before = state()
    assert bisect().exit_code == status
    assert state() == before


@pytest.mark.parametrize(
    ("costs", "revisions", "status", "message"),
    [
        ((), "first main", 2, "not in a git repository"),
        ((20, 24), "first nowhere", 2, "no commit 'nowhere'"),
        ((20, 24), "main first", 2, "not an ancestor"),
        ((20, 24), "main main", 2, "the same commit"),
        (("broken", 24), "first main", 2, "first does not run: it is broken"),
        ((20, "broken"), "first main", 2, "main does not run"),
        ((20, 20.2), "first main", 1, "not measurably slower"),
        ((24, 20), "first main", 1, "not measurably slower"),
    ],
)
def test_refusals(history, costs, revisions, status, message):
    if costs:
        history(*costs)
    done = bisect(revisions)
    assert done.exit_code == status and message in done.stderr


def test_an_untracked_model_imports_each_commits_own_firesteel_and_neighbours(history, tmp_path):
    history(20)
    Path("src/firesteel").mkdir(parents=True)
    Path("src/firesteel/__init__.py").write_text("mark = 'old'")
    Path("src/firesteel/errors.py").write_text("FiresteelError = ValueError")
    Path("neighbour.py").write_text("mark = 'committed'")
    git("add", ".")
    git("commit", "-qm", "Add the code")
    Path("neighbour.py").write_text("mark = 'edited'")
    Path("m.py").write_text("import firesteel, neighbour\nraise KeyError(firesteel.mark, neighbour.mark)")
    root = tmp_path.resolve()
    measure = measurer(root, ("first", "main"), "m.py:f", "eager", Settings())
    with bisection._worktrees(root, "main") as trees, pytest.raises(DoesNotRun, match="'old', 'committed'"):
        measure(*trees)
