import json

import pytest
from click.testing import CliRunner

from firesteel.cli import main

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=384, max_position_embeddings=64, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    transformers.ByT5Tokenizer().save_pretrained(path)
    return str(path)


def bench(*words):
    return CliRunner().invoke(main, ["bench", *words])


def test_each_engine_gets_its_rates_and_its_divergence(folder):
    done = bench(folder, "--generate", "4", "--length", "9", "--turns", "6", "--engines", "firesteel_int4", "--json")
    eager, ours = json.loads(done.stdout)["rows"]
    assert (eager["engine"], eager["divergence"], eager["same"]) == ("eager", 0, True)
    assert 0 < ours["divergence"] < 0.01 and ours["fallbacks"] == []
    assert ours["prompt"] > 0 and 0 < ours["decode_low"] <= ours["decode"] <= ours["decode_high"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--engines", "openvino"], "'openvino' cannot generate"),
        (["--csv", "out.csv"], "--csv does not apply with --generate"),
        ([], "takes 64 tokens, and this needs 144"),
    ],
)
def test_a_wrong_request_names_its_cause(folder, words, cause):
    done = bench(folder, "--generate", "4", *words)
    assert done.exit_code == 2 and cause in done.output
