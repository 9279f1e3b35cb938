from dataclasses import replace
from random import Random
from statistics import mean

import pytest
import torch
from tuning import linear_task, made_up_ratio, only_task

from firesteel.cpu.schedule import SCRATCH_BYTES
from firesteel.ir.target import TARGETS
from firesteel.tune import search
from firesteel.tune.cost_model import CostModel
from firesteel.tune.scheduler import BATCH, next_tasks
from firesteel.tune.trials import Outcome


def convolution_space(**settings):
    target = replace(TARGETS["avx512"], **{"threads": 2, **settings})
    return only_task(torch.nn.Conv2d(256, 256, 3, padding=1), torch.randn(1, 256, 56, 56), target=target).space


@pytest.mark.parametrize("registers", [16, 32])
def test_candidates_fit_the_registers_and_the_stack_and_need_no_second_repair(registers):
    space = convolution_space(registers=registers)
    picks = search.random_picks(space, {}, 200, Random(0))
    assert len(set(picks)) == 200 and {getattr(pick, "winograd", 0) for pick in picks} == {0, 2, 4}
    for pick in picks:
        assert (pick.rows + (pick.rows > 1)) * pick.vectors < registers and pick.scratch_bytes(
            space.kernel
        ) <= SCRATCH_BYTES
        assert space.repaired(pick) == pick


def test_the_space_leaves_out_winograd_and_threads_where_the_target_does():
    picks = search.random_picks(convolution_space(winograd=False, threads=1), {}, 100, Random(0))
    assert {(pick.algorithm, pick.parallel) for pick in picks} == {("matmul", False)}


def test_products_by_pairs_get_even_blocks_of_depth():
    target = replace(TARGETS["avx512"], features="+avx512bf16")
    space = only_task(torch.nn.Linear(202, 64).bfloat16(), torch.randn(8, 202).bfloat16(), target=target).space
    blocks = {pick.depth_block for pick in search.random_picks(space, {}, 100, Random(0)) if pick.instruction != "fma"}
    assert len(blocks) > 1 and all(block % 2 == 0 for block in blocks)


def test_guided_search_finds_better_schedules_than_random_search():
    pytest.importorskip("lightgbm")
    space, guided, blind, threads = linear_task().space, [], [], torch.get_num_threads()
    for seed in range(3):
        ratios, model, random = {}, CostModel(seed), Random(seed)
        for _ in range(6):
            for pick in search.evolved(space, ratios, BATCH, random, model):
                assert pick not in ratios
                ratios[pick] = made_up_ratio(pick) / made_up_ratio(space.default)
                model.add(space, pick, ratios[pick])
        guided.append(min(map(made_up_ratio, ratios)))
        blind.append(min(map(made_up_ratio, search.random_picks(space, {}, len(ratios), Random(seed)))))
    assert mean(guided) < mean(blind) and torch.get_num_threads() == threads


def test_a_small_space_runs_out():
    space = only_task(torch.neg, torch.randn(64)).space
    picks = search.random_picks(space, {}, 100, Random(0))
    assert 0 < len(picks) < 20 and not search.nearby(space, dict.fromkeys(picks, 1.1), BATCH)


def test_trials_go_where_the_model_spends_its_time():
    first = linear_task()
    tasks = [replace(first, uses=uses, seconds=time, ratios={}) for uses, time in ((1, 1.0), (8, 0.5), (1, 1e-4))]
    picks = search.random_picks(first.space, {}, 80, Random(0))
    for pick in picks:
        next_tasks(tasks, 1, 2)[0].note(pick, Outcome(1.0, "ok", "", 1.0))
    light, heavy, negligible = (len(task.ratios) for task in tasks)
    assert heavy > 3 * light > 0 == negligible
