"""Plants 4 microseconds in one of 16 commits to a copy of firesteel, and has `firesteel bisect` find it.

python tools/planted_regression.py [options of firesteel bisect]
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import firesteel

COMMITS, BROKEN, PLANTED = 16, 8, 11

SLOWDOWN = """

import time as _time

from firesteel.api.direct import compile as _compile


def compile(*arguments, **options):
    fast = _compile(*arguments, **options)

    def slowed(*args):
        until = _time.perf_counter_ns() + 4000
        while _time.perf_counter_ns() < until:
            pass
        return fast(*args)

    return slowed
"""


def main():
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder, "src", "firesteel")
        shutil.copytree(Path(firesteel.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
        source = (package / "__init__.py").read_text()

        def git(*arguments):
            identity = ["-c", "user.name=firesteel", "-c", "user.email=firesteel@example.invalid"]
            return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()

        git("init", "-q", "-b", "main")
        for number in range(COMMITS + 1):
            changes = SLOWDOWN * (number >= PLANTED) + "import a_missing_module\n" * (number == BROKEN)
            (package / "__init__.py").write_text(f"{source}{changes}# {number}\n")
            git("add", ".")
            git("commit", "-q", "-m", f"Change {number}")
        command = ["bisect", f"HEAD~{COMMITS}", "HEAD", "lennard_jones", "--threads", "1", *sys.argv[1:]]
        print("$ firesteel", *command, flush=True)
        done = subprocess.run(
            [sys.executable, "-m", "firesteel", *command], cwd=folder, stdout=subprocess.PIPE, text=True
        )
        print(done.stdout, end="")
        if done.returncode or not done.stdout.endswith(f"Change {PLANTED}\n"):
            sys.exit(f"The slowdown was planted in change {PLANTED}.")


if __name__ == "__main__":
    main()
