import pytest
import torch
from quantizing import BOUNDS, Tied, bits_of, error, parameter, words
from torch import nn
from torch.autograd import forward_ad

import firesteel

pytestmark = pytest.mark.usefixtures("no_grad")
both_widths = pytest.mark.parametrize("quantize", ["int8", "int4"])


def report_of(fast):
    return fast.report() if hasattr(fast, "report") else firesteel.backend_report()


@both_widths
def test_results_are_near_eager_and_the_report_names_each_weight(compile_with, quantize):
    model, ids, bits = Tied(), words(2, 5), int(quantize[3:])
    fast = compile_with(model, quantize=quantize, strict=True)
    assert 0 < error(fast(ids), model(ids)) < BOUNDS[quantize]
    report = report_of(fast)
    assert bits_of(report) == {"embed.weight": 8, "up.weight": bits, "down.weight": bits}
    table = next(x for x in report.quantized if "embed" in x.name)
    assert (table.shape, table.bytes_before, table.bytes_after) == ((80, 64), 80 * 64 * 4, 80 * 64 * 17 // 16)
    assert "quantised" in repr(report) and "up.weight" in repr(report) and "left in float" not in repr(report)


def test_a_plan_from_the_cache_reports_its_own_weights():
    first, again = (firesteel.compile(Tied(), (words(3),), quantize="int4").report() for _ in range(2))
    assert again.cached_variants == 1 and again.quantized == first.quantized
    layer, x = nn.Linear(32, 16), torch.randn(32)
    for name in ("one", "other"):
        model = nn.Sequential()
        model.add_module(name, layer)
        assert bits_of(firesteel.compile(model, (x,), quantize="int4").report()) == {f"{name}.weight": 4}


def test_the_report_says_what_is_left_in_float():
    model = nn.Sequential(nn.Linear(32, 16), nn.Linear(16, 4))
    report = firesteel.compile(model, (torch.randn(32),), quantize="int8").report()
    assert [x.shape for x in report.quantized] == [(16, 32)] and [x.shape for x in report.unquantized] == [(4, 16)]
    assert "left in float 1 weight" in repr(report) and not report.notes
    report = firesteel.compile(model[1], (torch.randn(16),), quantize="int8").report()
    assert not report.quantized and "Nothing has been quantised" in report.notes[0]


def test_quantising_is_never_a_default(monkeypatch):
    monkeypatch.setenv("FIRESTEEL_QUANTIZE", "int4")
    report = firesteel.compile(nn.Linear(32, 16), (torch.randn(32),)).report()
    assert not (report.quantized or report.unquantized or report.notes)
    with pytest.raises(ValueError, match="'int8', 'int4'"):
        firesteel.compile(nn.Linear(32, 16), quantize=True)


def test_variants_of_any_size_share_their_weights(compile_with):
    model = Tied()
    fast = compile_with(model, quantize="int4", dynamic=True)
    for ids in (words(7), words(2), words(29), words(1)):
        assert error(fast(ids), model(ids)) < BOUNDS["int4"]
    assert report_of(fast).variants == 2 and len(report_of(fast).quantized) == 3


def test_a_changed_weight_is_quantised_again(compile_with):
    model, ids = Tied(), words(2, 5)
    fast = compile_with(model, quantize="int8")
    fast(ids)
    model.up.weight.normal_()
    model.embed.weight.data = torch.randn(80, 64)
    assert error(fast(ids), model(ids)) < BOUNDS["int8"]


def test_frozen_weights_are_quantised_again_on_request():
    model, ids = Tied(), words(2, 5)
    fast = firesteel.compile(model, quantize="int8", freeze=True)
    before = fast(ids)
    model.up.weight.normal_()
    assert torch.equal(fast(ids), before)
    fast.refresh()
    assert error(fast(ids), model(ids)) < BOUNDS["int8"]


def test_calls_use_the_float_weights_until_a_background_build_ends():
    model, ids = Tied(), words(2, 5)
    fast = firesteel.compile(model, quantize="int8", background=True)
    assert torch.equal(fast(ids), model(ids))
    fast.wait()
    assert 0 < error(fast(ids), model(ids)) < BOUNDS["int8"] and len(fast.report().quantized) == 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_models_keep_their_dtype(dtype):
    model, ids = Tied().to(dtype), words(2, 5)
    fast = firesteel.compile(model, quantize="int8", strict=True)
    assert error(fast(ids), model(ids)) < BOUNDS["int8"] and len(fast.report().quantized) == 3


def test_autocast_quantises_the_cast_weights():
    model, x = nn.Linear(64, 48), torch.randn(3, 64)
    fast = firesteel.compile(model, quantize="int8", strict=True)
    with torch.autocast("cpu"):
        assert error(fast(x), model(x)) < BOUNDS["int8"]
    assert len(fast.report().quantized) == 1


@both_widths
def test_zeros_stay_zeros(quantize):
    model, x = nn.Linear(70, 17), torch.randn(3, 70)
    fast = firesteel.compile(model, quantize=quantize)
    assert torch.equal(fast(x * 0), model(x * 0))
    model.weight.zero_()
    assert torch.equal(fast(x), model(x))


@pytest.mark.parametrize("number", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_named(compile_with, number):
    model, ids = Tied(), words(2, 5)
    fast, message = compile_with(model, quantize="int4"), r"down\.weight holds NaN or infinity"
    model.down.weight[3, 5] = number
    with pytest.raises(firesteel.FiresteelError, match=message):
        fast(ids)
    model.down.weight[3, 5] = 0
    assert error(fast(ids), model(ids)) < BOUNDS["int4"]
    model.down.weight[0, 0] = -number
    with pytest.raises(firesteel.FiresteelError, match=message):
        fast(ids)


def test_tables_that_are_no_embeddings_stay_exact():
    mask, rows, x = parameter(40, 40).fill_(-torch.inf).triu_(1), torch.tensor([3, 7]), torch.randn(2, 40)

    def program(rows, x):
        return mask[rows], x.round() @ torch.linspace(0, 39, 40).diag()

    fast = firesteel.compile(program, quantize="int4", strict=True)
    assert all(map(torch.equal, fast(rows, x), program(rows, x))) and not fast.report().quantized


def test_a_call_in_grad_mode_is_quantised_and_has_no_derivatives():
    model, x = nn.Linear(32, 16), torch.randn(2, 32)
    fast = firesteel.compile(model, quantize="int8")
    want = fast(x)
    with torch.enable_grad():
        got = fast(x)
        assert torch.equal(got, want)
        with pytest.raises(firesteel.UnsupportedError, match="no gradients"):
            got.sum().backward()
    assert model.weight.grad is None
    with forward_ad.dual_level():
        assert torch.equal(fast(x), want)
        with pytest.raises(firesteel.UnsupportedError, match="no gradients"):
            fast(forward_ad.make_dual(x, x))


def test_a_training_graph_keeps_its_floats_and_warns(compile_with_backend):
    model, x = nn.Linear(32, 16), torch.randn(2, 32)
    with torch.enable_grad(), pytest.warns(UserWarning, match="keeps its float weights"):
        got = compile_with_backend(model, quantize="int8")(x)
        got.sum().backward()
    torch.testing.assert_close((got, model.weight.grad), (model(x), x.sum(0).expand(16, 32)))
    assert not firesteel.backend_report().quantized


def test_a_tiny_llama_generates_what_eager_finds_likely():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=80, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).eval(), words(1, 4)
    fast = firesteel.compile(model, quantize="int8", strict=True, dynamic=True)
    made = fast.generate(ids, max_new_tokens=4, min_new_tokens=4, output_logits=True, return_dict_in_generate=True)
    want = model(made.sequences[:, :-1]).logits[0, 3:]
    assert 0 < error(torch.cat(made.logits), want) < BOUNDS["int8"]
    assert len(fast.report().quantized) == 8 and not fast.report().unquantized
