import pytest
import torch

from firesteel.bench.models import InputSizes, ModelError, describe_inputs, load_model

transformers = pytest.importorskip("transformers")

ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
SPEECH = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
TINY = {
    "BertModel": ENCODER | {"vocab_size": 99},
    "GPT2LMHeadModel": {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 99, "n_positions": 32},
    "T5Model": {"d_model": 16, "d_ff": 16, "num_layers": 1, "vocab_size": 99},
    "ViTModel": ENCODER | {"image_size": 32},
    "WhisperModel": SPEECH | {"num_mel_bins": 4, "max_source_positions": 10},
}


@pytest.fixture
def saved(tmp_path):
    def save(name):
        kind = getattr(transformers, name)
        kind(kind.config_class(**TINY[name])).save_pretrained(tmp_path)
        return str(tmp_path)

    return save


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("GPT2LMHeadModel", "input_ids=int64[2, 32], attention_mask=int64[2, 32], use_cache=False"),
        ("T5Model", "attention_mask=int64[2, 128], decoder_input_ids=int64[2, 128]"),
        ("ViTModel", "pixel_values=float64[2, 3, 32, 32]"),
        ("WhisperModel", "input_features=float64[2, 4, 20], decoder_input_ids=int64[2, 16]"),
    ],
)
def test_each_kind_of_model_gets_inputs_that_it_runs_on(saved, name, inputs):
    workload = load_model(saved(name), InputSizes(batch=2), torch.float64)
    assert type(workload.model).__name__ == name and not workload.model.training
    assert inputs in describe_inputs(workload)
    assert workload.model(**workload.kwargs)[0].dtype == torch.float64


def test_text_is_padded_and_seeded(saved):
    folder = saved("BertModel")
    first, second = (load_model(folder, InputSizes(batch=2, length=16)).kwargs for _ in range(2))
    assert first["attention_mask"].sum(1).tolist() == [14, 12]
    assert torch.equal(first["input_ids"] != 0, first["attention_mask"].bool())
    assert torch.equal(first["input_ids"], second["input_ids"])


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [
        ("BertModel", InputSizes(shape=(8, 8)), "--shape does not apply"),
        ("ViTModel", InputSizes(length=8), "--length does not apply"),
        ("ViTModel", InputSizes(shape=(1, 3, 32, 32)), "HEIGHTxWIDTH"),
    ],
)
def test_a_size_that_does_not_fit_the_model_is_refused(saved, name, sizes, message):
    with pytest.raises(ModelError, match=message):
        load_model(saved(name), sizes)


def test_a_folder_without_a_model_is_refused_in_one_line(tmp_path):
    with pytest.raises(ModelError, match=r"\ACould not load .*\Z"):
        load_model(str(tmp_path))
