"""The benchmark suite: each program's name, size and group."""

from collections.abc import Callable, Iterable
from functools import partial

from firesteel.bench.networks import densenet, resnet
from firesteel.bench.objectives import heat_equation, mlp_classifier, pair_potential, small_convnet, small_transformer
from firesteel.bench.pretrained import Pretrained, image_classifier, text_encoder
from firesteel.bench.programs import (
    Program,
    chain,
    equation_of_state,
    half_vision,
    isoneutral_mixing,
    language,
    lennard_jones,
    vision,
)

_OCEAN = (204, 204, 26)  # about a million cells


def _on_grid(build: Callable[..., Program], *grid: int) -> Callable[..., Program]:
    """A grid has no batch axis, so a batch is that many grids end to end."""
    return lambda batch=1: build((batch * grid[0], *grid[1:]))


_BY_GROUP: dict[str, dict[str, Callable[..., Program | Pretrained]]] = {
    "overhead": {
        "lennard_jones": lennard_jones,
        "lennard_jones_1000": partial(lennard_jones, batch=1000),
        "equation_of_state": _on_grid(equation_of_state, 2, 2, 1),
        "isoneutral_mixing": _on_grid(isoneutral_mixing, 6, 6, 2),
    },
    "stencil": {
        "equation_of_state_1m": _on_grid(equation_of_state, *_OCEAN),
        "isoneutral_mixing_1m": _on_grid(isoneutral_mixing, *_OCEAN),
    },
    "vision": {
        "resnet50": partial(vision, "resnet50"),
        "resnet50_b16": partial(vision, "resnet50", batch=16),
        "densenet121": partial(vision, "densenet121"),
        "mobilenet_v2": partial(vision, "mobilenet_v2"),
    },
    "language": {"bert": partial(language, "Bert"), "gpt2": partial(language, "GPT2")},
    "pretrained": {
        "minilm_pretrained": partial(text_encoder, "sentence-transformers/all-MiniLM-L6-v2", 8, 64),
        "bert_pretrained": partial(text_encoder, "google-bert/bert-base-uncased", 1, 128),
        "resnet50_pretrained": partial(image_classifier, "resnet50.a1_in1k"),
    },
    "chains": {"chain_600": partial(chain, 600), "chain_6000": partial(chain, 6000)},
    "gpu": {"resnet50_b128": partial(half_vision, resnet), "densenet121_b128": partial(half_vision, densenet)},
    "training": {
        x.__name__: x for x in (pair_potential, heat_equation, mlp_classifier, small_convnet, small_transformer)
    },
}

SUITE = {name: build for group in _BY_GROUP.values() for name, build in group.items()}
GROUPS = {group: list(programs) for group, programs in _BY_GROUP.items()}
# A CPU would spend minutes on each program of `gpu`, `training` is for `--train`, and `pretrained` downloads.
GROUPS["all"] = [name for name in SUITE if name not in GROUPS["gpu"] + GROUPS["training"] + GROUPS["pretrained"]]


def expand_groups(names: Iterable[str]) -> list[str]:
    """Each model once, with a group's members in its place."""
    return list(dict.fromkeys(member for name in names for member in GROUPS.get(name, [name])))
