"""Random tensor programs whose results are exact, so that any difference from eager is a fault.

A program grows by lines of source, each tried in eager PyTorch. Data are small integers, with NaN and infinity
at times, and a line is dropped if it raises or if its result is large enough to be rounded.
"""

import math
import random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from support import fenced

SMALL = [1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9]
WIDE = [12, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 100, 130, 257]
DTYPES = ["float32"] * 9 + ["float64", "int64", "int64", "int32", "int16", "uint8", "bool", "bfloat16", "float16"]
LARGEST_VALUE, LARGEST_FACTOR, MOST_ELEMENTS = 2048, 40, 600_000

# x and y are tensors, d and e axes of x, k and j small numbers, n a signed one, and i holds positions along d.
VIEWS = """
{x}.transpose({d}, {e}); {x}.movedim({d}, {e}); {x}.unsqueeze({d}); {x}.select({d}, {n}); {x}.flatten({d})
{x}[{cut}]; {x}[{cut}]; {x}[..., {cut}]; {x}[..., {cut}]; {x}[:, {cut}]; {x}.diagonal({n}, {d}, {e}); {x}.reshape(-1)
{x}.unflatten({d}, (-1, {k})); {x}.unflatten({d}, ({k}, -1)); {x}.unfold({d}, {k}, {j}); {x}.chunk({k}, {d})[-1]
{x}.unsqueeze(0).expand({k}, *{x}.shape); {x}.reshape({x}.shape[::-1]); {x}.squeeze({d}); {x}.contiguous()
{x}.narrow({d}, {x}.size({d}) // 2, {x}.size({d}) // {k} // 2); {x}.narrow({d}, {k}, {x}.size({d}) - {k})
"""
MAPS = """
{x} + {y}; {x} - {y}; {x} * {y}; {x} + {y}; torch.maximum({x}, {y}); {x} > {y}; {x} == {y}; {x} * {n} + {k}; -{x}
torch.where({x} > 0, {x}, {y}); {x}.relu(); {x}.abs(); {x}.clamp(-{k}, {j}); {x}.clone(); {x} % {k}; {x} // {k}
finite({x}).long().to(torch.{dtype}); {x}.float(); {x}.masked_fill({y} > 0, {k}); {x} + {x}.size({d})
{x} + {x}.transpose({d}, {e}); {x} - {x}.amax({d}, True); {x} + {x}.sum({d}, True); {x} * {x}.flip({d})
{x} + torch.arange({x}.size(-1)); {x}.tril({n}); {x}.triu({n}); {x}.diff(dim={d}); {x}.unsqueeze(-1) + {y}.flatten()[:9]
{x}.transpose({d}, {e}).contiguous(); torch.full_like({x}, {k}); {x}.new_zeros({x}.shape)
"""
MOVES = """
torch.cat([{x}, {y}], {d}); torch.cat([{x}, {x} + 1, {y}], {d}); torch.cat([{x} * 2, {x}], {d}); {x}.flip({d})
torch.stack([{x}, {y}], {d}); torch.stack([{x} + 1, {x} * 2], -1); {x}.roll({n}, {d}); {x}.roll({k}); {x}.flip({d}, {e})
F.pad({x}, ({n}, {k})); F.pad({x}, ({k}, {n}, {j}, 0), value=1); F.pad({x}, ({k}, {j}), mode={mode!r})
F.pad({x}, ({j}, 0, 1, {k}), mode={mode!r}); {x}.repeat_interleave({k}, {d}); {x}.tile({k}); {x}.tile({j}, 1)
{x}.index_select({d}, {i}); {x}.movedim({d}, 0)[{i} - 1]; {x}.gather({d}, places({x}, {d})); {x}.diag_embed({n})
{x}.index_fill({d}, {i}, {k}); {x}.scatter_add({d}, places({x}, {d}), {x}); F.pixel_shuffle({x}, 2)
{x}.index_add({d}, {i}, {x}.index_select({d}, {i})); ({x} + 1).select_scatter({x}.select({d}, 0), {d}, {n})
F.interpolate({x}, scale_factor={k}); F.unfold({x}, {k}, padding=1, stride={j})
"""
REDUCTIONS = """
{x}.sum({d}); {x}.sum({d}, True); {x}.sum(({d}, {e})); {x}.sum(); {x}.amax({d}); {x}.amin(({d}, {e}), True); {x}.max()
{x}.argmax({d}); {x}.min({d}).indices; ({x} > 0).any({d}); ({x} != 1).all({d}); ({x} * {y}).sum({d}); {x}.cumsum({d})
{x}.cumsum({d}); {x}.cummax({d}).values; {x}.sort(dim={d}, stable=True).indices; {x}.topk({k}, {d}).values
{x}.sort({d}, True).values; F.max_pool2d({x}, {k}, {j}, {k} // 2); F.max_pool1d({x}, {k}, {j}, ceil_mode=True)
F.avg_pool2d({x}, {k}, {j}, {k} // 2, divisor_override=1)
"""
PRODUCTS = """
{x} @ {y}; {x} @ {y}.mT; {x}.mT @ {y}; {x} @ {x}.mT; {x} @ {matrix}.t(); F.linear({x}, {matrix}); {matrix} @ {x}.mT
F.linear({x}.relu(), {matrix}).relu(); F.conv1d({x}, {filters1}, None, {j}, {k} - 1)
F.conv2d({x}, {filters2}, None, {j}, {k} - 1); F.conv2d({x}, {filters2}, None, 1, {k}, {j})
F.conv2d(finite({x}), {wide_filters}, padding=1).round(); F.conv2d({x}, {depthwise}, None, {j}, 1, 1, {x}.size(-3))
F.conv_transpose2d(finite({x}), {filters2}.transpose(0, 1), None, {j}, {k} - 1)
"""
WRITES = """
{x}.add_({y}.clone()); {x}.copy_({y}.clone()); {x}.mul_({y} + 0); {x}.add_({k}); {x}.fill_({k}); {x}.neg_(); {x}.relu_()
{x}.copy_({x}.flip({d})); {x}.add_({x}.roll({n}, {d})); {x}.copy_({x}.transpose({d}, {e}).clone()); {x}.add_({x})
{x}[1:].copy_({x}[:-1] + 1); {x}[..., :-{k}].add_({x}[..., {k}:].clone()); {x}[..., {cut}].mul_(2); {x}[{cut}].zero_()
{x}.sub_({x}.amax({d}, True)); {x}.masked_fill_({y} > 0, {k}); {x}.index_fill_({d}, {i}, {k}); {x}.cumsum_({d})
{x}.index_add_({d}, {i}, {x}.index_select({d}, {i})); {x}.scatter_add_({d}, places({x}, {d}), {x}.clone())
{x}.select({d}, 0).copy_({x}.sum({d})); {x}.select({d}, -1).add_({x}.select({d}, 0).clone()); {x}.tril_({n})
"""
FAMILIES = {VIEWS: 5, MAPS: 5, MOVES: 4, REDUCTIONS: 3, PRODUCTS: 3, WRITES: 4}
PRELUDE = """
def finite(x): return x.nan_to_num(0, 1, -1)
def places(x, d): return finite(x).long() % x.size(d)
def positions(y, size): return finite(y).long().flatten()[:19] % size
"""


class Operand(NamedTuple):
    shape: tuple  # of an argument: positions in a tuple of sizes; of a weight: the sizes
    dtype: str
    layout: str
    seed: int

    def build(self, shape):
        rng, dtype = random.Random(self.seed), getattr(torch, self.dtype)
        order = rng.sample(range(len(shape)), len(shape)) if self.layout != "dense" else range(len(shape))
        strides, step = [0] * len(shape), rng.choice([1, 2, 3]) if self.layout == "gaps" else 1
        for axis in reversed(order):
            strides[axis], step = step, step * max(1, shape[axis]) + (self.layout == "gaps")
        generator = torch.Generator().manual_seed(self.seed)
        data = torch.randint(-2, 3, shape, generator=generator)
        data = (data.abs() if dtype == torch.uint8 else data).to(dtype)
        if self.seed % 5 == 1 and dtype.is_floating_point:
            for special in (math.nan, math.inf, -math.inf):
                data[torch.rand(shape, generator=generator) < 1 / (1 + data.numel())] = special
        return fenced(torch.empty_strided(shape, strides, dtype=dtype).copy_(data), at_end=self.seed % 3 > 0)


class Program(NamedTuple):
    operands: list
    weights: dict
    lines: list  # each is a name and an expression
    results: list
    calls: list  # the sizes in each

    def source(self):
        head = f"def program({', '.join(f'x{at}' for at in range(len(self.operands)))}):"
        body = [f"{name} = {expression}" for name, expression in self.lines]
        return "\n    ".join([head, *body, f"return [{', '.join(self.results)}]"])

    def __str__(self):
        arguments = [[(x.dtype, tuple(x.shape), x.stride()) for x in self.arguments(sizes)] for sizes in self.calls]
        weights = {name: weight for name, weight in self.weights.items() if name in self.source()}
        return "\n".join(map(str, [self.source(), *arguments, weights]))

    def namespace(self):
        names = {"torch": torch, "F": F} | {name: weight.build(weight.shape) for name, weight in self.weights.items()}
        exec(PRELUDE, names)
        return names

    def function(self):
        exec(self.source(), names := self.namespace())
        return names["program"]

    def arguments(self, sizes):
        return [operand.build([sizes[at] for at in operand.shape]) for operand in self.operands]

    def values(self, sizes):
        """Every name's value in eager, or None if a line raises or is not exact."""
        names = self.namespace() | {f"x{at}": x for at, x in enumerate(self.arguments(sizes))}
        return names if all(_run(name, expression, names) for name, expression in self.lines) else None

    def smaller(self):
        """Programs with one call, result or line less."""
        for field in ("calls", "results", "lines"):
            items = getattr(self, field)
            for at in reversed(range(len(items))):
                yield self._replace(**{field: items[:at] + items[at + 1 :]})


def _largest(x):
    return x.double().nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0


def _run(name, expression, names):
    try:
        code = compile(expression, "<line>", "eval")
        operands = [names[used] for used in code.co_names if isinstance(names.get(used), torch.Tensor)]
        if any(sign in expression for sign in ("@", "linear", "conv", ").sum")):
            halves = any(x.element_size() == 2 and x.is_floating_point() for x in operands)
            if max(map(_largest, operands)) > (2 if halves else LARGEST_FACTOR):
                return False
        if "_(" in expression and _overlaps_itself(operands[0]):
            return False
        if math.prod(x.numel() for x in operands) > 1e9 and "@" in expression:
            return False
        result = names[name] = eval(code, names)
    except (RuntimeError, IndexError, ValueError, TypeError, NameError, AssertionError):
        return False
    limit = 64 if result.dtype in (torch.bfloat16, torch.float16) else LARGEST_VALUE
    return result.numel() <= MOST_ELEMENTS and result.dim() <= 5 and _largest(result) <= limit


def _overlaps_itself(x):
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * max(0, size - 1)
    return False


class _Blanks(dict):
    """What fills in a template; each blank is drawn when it is first used."""

    def __init__(self, rng, names, tensors, weights):
        x = tensors[-1 - min(int(rng.expovariate(0.5)), len(tensors) - 1)]
        rank = max(1, names[x].dim())
        super().__init__(x=x, y=rng.choice(tensors), d=rng.randrange(-rank, rank), e=rng.randrange(rank))
        self.update(k=rng.randint(1, 4), j=rng.randint(1, 3), n=rng.randint(-3, 3), dtype=rng.choice(DTYPES))
        self["cut"] = rng.choice(["1:", ":-1", "::2", "1::2", "2:-3", "1::3", ":2", "-3:", "5:", "::5"])
        self["mode"] = rng.choice(["reflect", "replicate", "circular"])
        self["i"] = f"positions({self['y']}, {x}.size({self['d']}))"
        self.rng, self.names, self.weights = rng, names, weights

    def __missing__(self, kind):
        rng, x = self.rng, self.names[self["x"]]
        sizes, count, taps = (1, 1, 1, *x.shape), rng.choice(SMALL + WIDE), rng.choice([1, 2, 3, 3, 5])
        shape = {
            "matrix": (count, sizes[-1]),
            "filters1": (count, sizes[-2], taps),
            "filters2": (rng.choice([sizes[-3], min(count, 33)]), sizes[-3], taps, rng.choice([taps, 1, 3])),
            "wide_filters": (rng.choice([16, 33, 48]), sizes[-3], 3, 3),
            "depthwise": (sizes[-3], 1, taps, taps),
        }[kind]
        name, dtype = f"w{len(self.weights)}", str(x.dtype).removeprefix("torch.")
        shape = shape if math.prod(shape) < MOST_ELEMENTS else (1,)
        self.weights[name] = weight = Operand(shape, dtype, rng.choice(["dense", "permuted"]), 5 * rng.randrange(999))
        self.names[name] = weight.build(shape)
        return name


def _sizes(rng, shapes, most):
    while True:
        sizes = [0 if rng.random() < 0.02 else rng.choice(rng.choice([SMALL, WIDE])) for _ in range(4)]
        if all(math.prod(max(1, sizes[at]) for at in shape) <= most for shape in shapes):
            return sizes


def random_program(seed):
    rng = random.Random(seed)
    main, dtype = [rng.choice([at, at, rng.randrange(4)]) for at in range(rng.choice([1, 2, 2, 3, 3, 4, 4]))], "float32"
    operands = []
    for at in range(rng.randint(1, 3)):
        shape = rng.choice([main, main, main[1:], main[::-1], main[-1:]]) if at else main
        dtype = rng.choice([dtype, rng.choice(DTYPES)])
        layout = rng.choice(["dense", "dense", "permuted", "gaps"])
        operands.append(Operand(tuple(shape), dtype, layout, rng.randrange(1 << 30)))
    most = rng.choice([300, 5000, 5000, 200_000])
    calls = [_sizes(rng, [main], limit) for limit in (most, 5000, 100_000)]
    program, length = Program(operands, {}, [], [], calls), rng.randint(2, 12)
    tensors, names = [f"x{at}" for at in range(len(operands))], program.values(calls[0])
    for _ in range(20 * length):
        (family,) = rng.choices(list(FAMILIES), FAMILIES.values())
        template, weights = rng.choice(family.strip().replace("\n", "; ").split("; ")), dict(program.weights)
        line = f"v{len(program.lines)}", template.format_map(_Blanks(rng, names, tensors, weights))
        if _run(*line, names):
            program.lines.append(line)
            program.weights.update(weights)
            tensors.append(line[0])
        elif family is WRITES:
            names = program.values(calls[0])
        if len(program.lines) == length:
            break
    used = " ".join(expression for _, expression in program.lines)
    program.results.extend(name for name in tensors if rng.random() < (0.1 if name in used else 0.9))
    return program
