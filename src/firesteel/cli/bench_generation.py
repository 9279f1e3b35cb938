"""`firesteel bench --generate`: how fast each engine reads a prompt and writes tokens."""

from collections.abc import Sequence
from typing import Any

import click

from firesteel.bench.result_file import Row
from firesteel.cli import BadInput
from firesteel.cli.measuring import check_engines, require_a_model, stoppable
from firesteel.cli.output import duration, print_table


def measure(models: Sequence[str], named: str | None, warm: bool, options: dict[str, Any]) -> list[Row]:
    from tqdm import tqdm

    from firesteel.bench.generation import DIRECT, why_unavailable
    from firesteel.bench.results import benchmark_generation
    from firesteel.bench.runner import Settings

    engines = [x for x in dict.fromkeys(map(str.strip, named.split(",")) if named else DIRECT) if x != "eager"]
    check_engines([], None)
    for engine in engines:
        if reason := why_unavailable(engine):
            raise BadInput(reason)
    rows: list[Row] = []
    with stoppable(), tqdm(models, unit="model", disable=None, leave=False) as bar:
        for model in bar:
            rows += benchmark_generation(model, engines, Settings(**options), warm, bar.set_description_str)
    require_a_model(rows)
    return rows


def print_results(rows: Sequence[Row]) -> None:
    heads = ["model", "engine", "prompt", "decode", "95% interval", "divergence", "same tokens", "first answer"]
    heads += ["warm start"] * any(row.get("warm_seconds") for row in rows)
    lines, notes = [], ["Prompt and decode are in tokens a second, and the divergence from eager is in nats."]
    for row in rows:
        name, engine = row["name"], row["engine"]
        if row["accuracy"] != "pass":
            lines.append([name, engine, "failed"])
            notes.append(f"{name}, {engine}: {row['accuracy']}")
            continue
        rates = "{prompt:.0f}|{decode:.1f}|{decode_low:.1f} - {decode_high:.1f}".format(**row).split("|")
        starts = [duration(x) for x in (row["first_seconds"], row["warm_seconds"]) if x]
        lines.append([name, engine, *rates, f"{row['divergence']:.1e}", "yes" if row["same"] else "no", *starts])
        notes += [f"{name}, {engine}: PyTorch runs {fallback}" for fallback in row["fallbacks"]]
    print_table(heads, lines, left=(0, 1))
    click.echo("\n".join(["", *notes]))
