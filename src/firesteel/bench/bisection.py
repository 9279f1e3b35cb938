"""Finds the commit that slowed a benchmark, with `git bisect` in worktrees of its own."""

import math
import os
import re
import shutil
import signal
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from firesteel.bench.measure import median_interval
from firesteel.bench.runner import EngineRunner, Settings, take_turns
from firesteel.errors import FiresteelError

Turns = list[tuple[float, float]]  # seconds a call for the good commit and for the other, side by side
Measure = Callable[[Path, Path], Turns]

_ATTEMPTS = 3
_GIT_REDIRECTIONS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


class CannotBisect(FiresteelError):
    """The request names nothing that can be bisected."""


class DoesNotRun(Exception):
    def __init__(self, tree: Path, reason: str) -> None:
        super().__init__(reason)
        self.tree = tree


class Probe(NamedTuple):
    commit: str
    subject: str
    verdict: str  # good, bad or skip
    seconds: float | None = None
    good_seconds: float | None = None
    reason: str = ""


class Bisection(NamedTuple):
    suspects: list[str]  # more than one if skipped commits hide the first bad one
    steps: list[Probe]


def _run_git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    environment = {name: x for name, x in os.environ.items() if name not in _GIT_REDIRECTIONS} | {"LC_ALL": "C"}
    command = ["git", "-C", str(folder), "-c", "core.hooksPath=/dev/null", "-c", "submodule.recurse=false", *arguments]
    try:
        # In a group of its own, Ctrl-C cannot stop it half way.
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            process_group=0,
        )
    except FileNotFoundError:
        raise CannotBisect("Bisecting needs git, which is not on the PATH.") from None
    try:
        output, errors = process.communicate()
    except BaseException:
        process.communicate()
        raise
    return subprocess.CompletedProcess(command, process.returncode, output.strip(), errors.strip())


def _git(folder: Path, *arguments: str) -> str:
    done = _run_git(folder, *arguments)
    if done.returncode:
        raise FiresteelError(f"git {arguments[0]} failed: {' '.join(done.stderr.split())}")
    return done.stdout


def repository_root(folder: Path) -> Path:
    done = _run_git(folder, "rev-parse", "--show-toplevel")
    if done.returncode:
        raise CannotBisect(f"{folder} is not in a git repository's checkout.")
    return Path(done.stdout)


def resolve(root: Path, revision: str) -> str:
    done = _run_git(root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    if done.returncode or not re.fullmatch("[0-9a-f]+", done.stdout):
        raise CannotBisect(f"{root} has no commit {revision!r}.")
    return done.stdout


def subject(root: Path, commit: str) -> str:
    return _git(root, "log", "-1", "--no-show-signature", "--format=%s", commit, "--")


@contextmanager
def _worktrees(root: Path, commit: str) -> Iterator[tuple[Path, Path]]:
    """Git keeps a bisection's state in its worktree, so the user's own is not disturbed."""
    folder = Path(tempfile.mkdtemp(prefix="firesteel-bisect-")).resolve()
    trees = folder / "good", folder / "candidate"
    try:
        for tree in trees:
            _git(root, "worktree", "add", "--detach", str(tree), commit)
        yield trees
    finally:
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            for tree in trees:
                _run_git(root, "worktree", "remove", "--force", "--force", str(tree))
            shutil.rmtree(folder, ignore_errors=True)
        finally:
            signal.signal(signal.SIGINT, handler)


def bisect(
    root: Path, good: str, bad: str, measure: Measure, threshold: float, report: Callable[[Probe], None]
) -> Bisection:
    """`bad` must be slower than `good` by the fraction `threshold`. A commit is bad if its time is nearer `bad`'s."""
    first, last = resolve(root, good), resolve(root, bad)
    if first == last:
        raise CannotBisect(f"{good} and {bad} are the same commit.")
    if _run_git(root, "merge-base", "--is-ancestor", first, last).returncode:
        raise CannotBisect(f"{good} is not an ancestor of {bad}. Name the good commit first.")
    steps: list[Probe] = []

    def record(commit: str, verdict: str, turns: Turns, reason: str = "") -> str:
        step = Probe(commit, subject(root, commit), verdict, reason=reason)
        if turns:
            before, after = map(statistics.median, zip(*turns, strict=True))
            step = step._replace(seconds=after, good_seconds=before)
        steps.append(step)
        report(step)
        return verdict

    with _worktrees(root, first) as (baseline, tree):

        def judge(commit: str, line: float) -> str:
            _check_out(tree, commit)
            turns: Turns = []
            try:
                for _ in range(_ATTEMPTS):
                    turns += measure(baseline, tree)
                    low, high = median_interval(_ratios(turns))
                    if not low <= line <= high:
                        break
            except DoesNotRun as error:
                if error.tree == baseline:
                    raise FiresteelError(f"{good} no longer runs: {error}") from None
                return record(commit, "skip", [], str(error))
            return record(commit, "bad" if statistics.median(_ratios(turns)) > line else "good", turns)

        _check_out(tree, last)
        ends: Turns = []
        for _ in range(2):  # two processes can differ by luck, so the gap must show in two pairs
            try:
                ends += (turns := measure(baseline, tree))
            except DoesNotRun as error:
                raise CannotBisect(f"{good if error.tree == baseline else bad} does not run: {error}") from None
            low, high = median_interval(_ratios(turns))
            if low <= 1 or statistics.median(_ratios(turns)) <= 1 + threshold:
                raise FiresteelError(
                    f"{bad} is not measurably slower than {good}: it takes {low:.2f} to {high:.2f} times as long, "
                    f"and the threshold is {1 + threshold:.2f}. There is nothing to bisect."
                )
        record(last, "bad", ends)
        line = math.sqrt(statistics.median(_ratios(ends)))
        done = _run_git(tree, "bisect", "start", "--no-checkout", last, first, "--")
        while not (suspects := _suspects(done)):
            commit = resolve(tree, "BISECT_HEAD")
            done = _run_git(tree, "bisect", judge(commit, line), commit)
    return Bisection(suspects, steps)


def _ratios(turns: Turns) -> list[float]:
    return [after / before for before, after in turns]


def _check_out(tree: Path, commit: str) -> None:
    _git(tree, "clean", "-ffdxq")  # Python would take the last commit's bytecode for a file of equal size and age
    _git(tree, "checkout", "--force", "--detach", commit)


def _suspects(done: subprocess.CompletedProcess[str]) -> list[str]:
    """Empty while git has more commits to try."""
    if match := re.search(r"^([0-9a-f]{40,}) is the first '?bad'? commit", done.stdout, re.MULTILINE):
        return [match[1]]
    if done.returncode and "could be any of" in done.stdout:
        return re.findall(r"^[0-9a-f]{40,}", done.stdout, re.MULTILINE)
    if done.returncode:
        raise FiresteelError(f"git bisect failed: {' '.join((done.stderr or done.stdout).split())}")
    return []


def measurer(root: Path, revisions: tuple[str, str], model: str, engine: str, settings: Settings) -> Measure:
    """Times `model` in two worktrees, each of which stands in for `root` on the import path."""

    def moved(path: Path, tree: Path) -> Path:
        return tree / path.relative_to(root) if path.is_relative_to(root) else path

    def in_history(path: Path) -> bool:
        names = (f"{resolve(root, revision)}:{path.relative_to(root)}" for revision in revisions)
        return any(not _run_git(root, "cat-file", "-e", name).returncode for name in names)

    file, colon, function = model.rpartition(":") if ".py:" in model else ("", "", "")
    source = Path(file).resolve()
    versioned = bool(file) and source.is_relative_to(root) and in_history(source)
    if file and not versioned and not source.is_file():
        raise CannotBisect(f"There is no file {file}.")
    packages = [path for path in (root / "src/firesteel", root / "firesteel") if in_history(path / "__init__.py")]
    if not file and not packages:
        raise CannotBisect(f"{root} holds neither {model} nor firesteel. Name a model in it as file.py:function.")
    inherited = [Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]

    def start(tree: Path, cache: str) -> EngineRunner:
        if packages and not any(moved(path / "__init__.py", tree).exists() for path in packages):
            raise DoesNotRun(tree, "it has no firesteel package")
        if file and not versioned and source.is_relative_to(root):  # there, it imports that commit's neighbours
            moved(source, tree).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, moved(source, tree))
        name = f"{moved(source, tree)}{colon}{function}" if file else os.path.abspath(model)
        paths = os.pathsep.join(str(moved(path, tree)) for path in (root / "src", root, *inherited))
        folder = moved(Path.cwd().resolve(), tree)
        folder.mkdir(parents=True, exist_ok=True)
        name = name if file or os.path.isdir(model) else model
        return EngineRunner(name, engine, settings, cache, str(folder), {"PYTHONPATH": paths})

    def measure(baseline: Path, tree: Path) -> Turns:
        with tempfile.TemporaryDirectory(prefix="firesteel-bench-") as caches, ExitStack() as stack:
            runners = {
                x: stack.enter_context(closing(start(x, os.path.join(caches, x.name)))) for x in (tree, baseline)
            }

            def check() -> None:
                for where, runner in runners.items():
                    if runner.failure:
                        raise DoesNotRun(where, runner.failure.reason.replace(f"{where}{os.sep}", ""))

            for runner in runners.values():
                runner.load()
                runner.first_call()
                check()
            take_turns(list(runners.values()), settings)
            check()
            return list(zip(runners[baseline].latencies, runners[tree].latencies, strict=True))

    return measure
