"""The source of schedules that the pipeline is handed: it tunes first, if the options ask for that."""

from collections.abc import Callable

import torch

from firesteel.build import cache
from firesteel.driver.options import Options
from firesteel.driver.pipeline import TracedVariant
from firesteel.driver.report import Ledger
from firesteel.tune.choices import Choices
from firesteel.tune.database import Database


def tuned_schedules(
    traced: TracedVariant, options: Options, ledger: Ledger, checkpoint: Callable[..., None] | None
) -> Choices:
    if options.search_space:
        with ledger.stage("tune"):
            _tune(traced, options.search_space, checkpoint)
    with ledger.stage("cache"):
        return Choices()


def _tune(traced: TracedVariant, search_space: int, checkpoint: Callable[..., None] | None) -> None:
    """A cache entry marks a program as already tuned, so that it need not be lowered to find that out."""
    database, capture = Database(), traced.capture

    def note() -> str:
        state = database.path, database.revision(), str(search_space)
        return cache.key_of("tuned", torch.__version__, capture.fingerprint, repr(traced.target), *state)

    if cache.fetch(note()) is None:
        from firesteel.tune.session import tune

        tune(
            capture.lower(), traced.example, traced.target, search_space=search_space, database=database,
            progress=(lambda _: checkpoint()) if checkpoint else None, skip_settled=True,
        )  # fmt: skip
        cache.store(note(), b"")
