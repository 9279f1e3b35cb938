"""Random stateful programs give eager's results and leave eager's state, whatever is edited between their calls.

`STATE_PROGRAMS=100:500 pytest tests/test_state_property.py` runs those seeds in place of the usual few.
"""

import os
import random

import pytest
import torch
from test_state_reads import example, namespace
from test_state_writes import snapshot

import firesteel

SEEDS = range(*map(int, os.environ.get("STATE_PROGRAMS", "0:100").split(":")))
CALLS = 12  # fewer than the limit of variants

# Weights and arguments are small integers, so the order of a sum makes no difference.
SETUP = """
layer = nn.Linear(4, 4)
layer.weight.copy_(torch.eye(4)), layer.bias.zero_()
array_, row = layer.weight.detach().numpy(), layer.weight.data[1]
g, Box.c, slots, local, variable = 1, 1, Slots(), threading.local(), contextvars.ContextVar("variable", default=1)
slots.k = local.k = 1
o.config, o.items, o.table, o.tags, o.queue = Data(1), [1, 2], {"a": 1}, set(), deque([1], maxlen=2)
o.counts, o.log, o.flag, o.h, o.numbers = Counter(), [], False, T(0), np.ones(2)
closed = (lambda k: lambda: k)(1)
def default(k=1): return k
Box.method = lambda self: 1
"""
STATE = "o, g, Box.c, slots, local.k, closed(), dict(layer.named_parameters())"
PLACES = [
    *("g", "Box.c", "o.k", "slots.k", "local.k", "o.config.k", "o.items[0]", "o.items[-1]", "o.table['a']"),
    *("o.counts['a']", "o.queue[0]", "closed.__closure__[0].cell_contents"),
]
# What a program may read, with the edits that bear on it.
READS = {
    **{place: [f"{place} = {{n}}", f"{place} += 1"] for place in PLACES if "__closure__" not in place},
    "closed()": [f"{PLACES[-1]} = {{n}}"],
    "o.c": ["o.c = {n}", "vars(o).pop('c', None)", "Box.c = {n}"],
    "getattr(o, 'extra', 0)": ["o.extra = {n}", "vars(o).pop('extra', None)"],
    "getattr(o.config, 'k')": ["o.config = Data({n})"],
    "default()": ["default.__defaults__ = ({n},)"],
    "o.method()": ["Box.method = lambda self: {n}", "o.method = lambda: {n}"],
    "variable.get()": ["variable.set({n})"],
    "int(os.getenv('GAIN', 1))": ["os.environ['GAIN'] = '{n}'", "os.environ.pop('GAIN', None)"],
    "len(o.items)": ["o.items.append({n})", "o.items = [{n}]", "del o.items[1:]"],
    "sum(o.items)": ["o.items.insert(0, {n})", "o.items.reverse()"],
    "sum(o.table.values())": ["o.table['b'] = {n}", "o.table = dict(a={n})"],
    "o.table.get('b', 0)": ["o.table['b'] = {n}", "o.table.pop('b', None)"],
    "len(o.log)": ["o.log.clear()", "o.log = []"],
    "int(1 in o.tags)": ["o.tags ^= {{1}}"],
    "o.queue[-1]": ["o.queue.append({n})"],
    "(2 if o.flag else 3)": ["o.flag = not o.flag"],
    "float(o.numbers[0])": ["o.numbers[0] = {n}"],
    "t": [],
}
WRITES = [
    *("{place} = {value}", "{place} += 1", "{place} = {place} / 2", "{place}, {other} = {other}, {place}"),
    *("o.log.append({value})", "o.log.append(y)", "o.items.append({value})", "o.queue.append({value})"),
    *("o.table['b'] = {value}", "o.table.pop('b', None)", "o.extra = {value}", "vars(o).pop('extra', None)"),
    *("o.flag = not o.flag", "o.tags.add(1)", "o.items.reverse()", "o.items = [{value}, *o.items[:1]]"),
    *("o.config = Data({value})", "o.h = o.h + x", "o.h += x", "if {value} > 2: {place} = 0"),
]
WEIGHT_EDITS = [
    *("layer.weight[0, 1] = {n}", "layer.weight.data[2:].fill_({n})", "layer.bias.data.add_({n})"),
    *("array_[3, 0] = {n}", "row.fill_({n})", "layer.bias.detach().numpy()[1] = {n}"),
    *("layer.weight = nn.Parameter(torch.eye(4) * {n})", "layer.bias.data = T({n})", "o.h = T({n})", "o.h.fill_({n})"),
]


def random_program(seed):
    """Its source, and for each call the edits that precede it and its number."""
    rng = random.Random(seed)
    reads = rng.sample(list(READS), 4)
    places = [x for x in reads if x in PLACES] + rng.sample(PLACES, 2)
    lines = [f"seen.append({x})" for x in reads]
    for write in rng.sample(WRITES, rng.randrange(5)):
        lines.append(write.format(place=rng.choice(places), other=rng.choice(places), value=rng.choice(reads)))
    rng.shuffle(lines)
    lines = ["global g", "y, seen = layer(x), []", *lines, f"return y * float({rng.choice(reads)}), seen"]
    edits = [edit for x in reads for edit in READS[x]]
    steps = []
    for _ in range(CALLS):
        chosen = [rng.choice(rng.choice([edits, edits, WEIGHT_EDITS])) for _ in range(rng.choice([0, 0, 1, 2]))]
        steps.append(("; ".join(x.format(n=rng.randrange(-2, 6)) for x in chosen), rng.randrange(-2, 6)))
    return "\n    ".join(["def f(x, t):", *lines]), steps


def history(source, steps, wrap):
    with namespace(SETUP, source) as names:
        program, seen = wrap(names["f"]), []
        for step, (edits, t) in enumerate(steps):
            exec(edits, names)
            y, read = program(example(step), t)
            seen.append((y.clone(), snapshot((read, eval(STATE, names)))))
        return seen


@pytest.mark.parametrize("seed", SEEDS)
def test_random_stateful_program_matches_eager(seed):
    source, steps = random_program(seed)
    want = history(source, steps, lambda f: f)
    got = history(source, steps, lambda f: firesteel.compile(f, strict=True))
    for step, ((ours, our_state), (theirs, their_state)) in enumerate(zip(got, want, strict=True)):
        story = f"{source}\nafter {steps[: step + 1]}"
        assert our_state == their_state, story
        assert torch.allclose(ours, theirs), story
