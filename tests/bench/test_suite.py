import pytest
import torch

from firesteel.bench.measure import difference, median_interval
from firesteel.bench.models import InputSizes, ModelError, load_model
from firesteel.bench.suite import GROUPS, expand_groups


@pytest.mark.parametrize("name", [*GROUPS["overhead"], "chain_600"])
def test_a_program_is_the_same_each_time_and_follows_the_batch(name):
    first, second = load_model(name), load_model(name)
    with torch.no_grad():
        assert difference(first.model(*first.args), second.model(*second.args)) == 0
    small, large = (len(load_model(name, InputSizes(batch=batch)).args[0]) for batch in (1, 3))
    assert large == 3 * small


def test_groups_expand_in_order_and_only_where_several_models_are_taken():
    assert expand_groups(["gpt2", "language", "a.py:f"]) == ["gpt2", "bert", "a.py:f"]
    with pytest.raises(ModelError, match="Name one of bert, gpt2"):
        load_model("language")
    with pytest.raises(ModelError, match="--length does not apply"):
        load_model("lennard_jones", InputSizes(length=4))


@pytest.mark.parametrize(("count", "ranks"), [(6, (1, 6)), (9, (2, 8)), (15, (4, 12)), (100, (40, 61))])
def test_the_interval_has_the_ranks_of_the_sign_test(count, ranks):
    assert median_interval(range(count, 0, -1)) == ranks
