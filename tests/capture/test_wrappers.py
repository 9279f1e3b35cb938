import pytest
import torch
import torch.nn.functional as F
from quantizing import error, prepared_dtypes
from torch import nn
from torch.utils._pytree import tree_map_only

import firesteel

torchao = pytest.importorskip("torchao.quantization")
pytestmark = pytest.mark.usefixtures("no_grad")

each_config = pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
each_entry = pytest.mark.parametrize("entry", ["direct", "backend"])
# A last bit of difference before an activation is rounded can move it by a whole step.
BOUND = 1e-3


def quantized(config, dtype=torch.float32, **options):
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 50, bias=False)).to(dtype)
    torchao.quantize_(model.eval(), getattr(torchao, config)(**options))
    return model


def compiled(entry, model):
    if entry == "direct":
        return firesteel.compile(model, strict=True)
    torch.compiler.reset()
    return torch.compile(model, backend="firesteel", fullgraph=True, options={"strict": True})


@each_config
@each_entry
def test_a_torchao_model_gives_eagers_answers_at_each_size(entry, config):
    fast = compiled(entry, model := quantized(config))
    for x in (torch.randn(2, 9, 64), torch.randn(3, 11, 64), torch.randn(4, 5, 64), torch.randn(1, 64)):
        assert error(fast(x), model(x)) < BOUND
    report = fast.report() if entry == "direct" else firesteel.backend_report()
    assert (report.variants, report.notes) == (3, ())


@each_config
@each_entry
def test_a_torchao_model_gets_no_float_copy_of_a_weight(entry, config, monkeypatch):
    from firesteel.runtime import preparation

    made, piece = [], preparation.Piece
    monkeypatch.setattr(preparation, "Piece", lambda key, x, address: made.append(x) or piece(key, x, address))
    compiled(entry, quantized(config))(torch.randn(20, 64))
    assert {x.dtype for x in made if x.numel() > 256} == {torch.int8}


@each_config
@each_entry
def test_each_kind_of_change_to_a_torchao_weight_is_seen(entry, config):
    model, x = quantized(config), torch.randn(7, 64)
    fast, layer = compiled(entry, model), model[3]
    changes = [
        lambda: None,
        lambda: layer.weight.qdata[:9].fill_(5),
        lambda: layer.weight.scale.mul_(2),
        lambda: setattr(layer.weight, "scale", layer.weight.scale * 3),
        lambda: model.load_state_dict(quantized(config).state_dict()),
        *[lambda: setattr(layer, "weight", quantized(config)[3].weight)] * 3,
        lambda: setattr(layer.weight, "act_pre_scale", torch.rand(256)),
    ]
    for change in changes:
        change()
        assert error(fast(x), model(x)) < BOUND


def test_a_change_deep_in_a_weights_settings_is_seen():
    model, x = quantized("Int8DynamicActivationInt8WeightConfig"), torch.randn(7, 64) + 1
    fast = compiled("direct", model)
    before = fast(x)
    model[0].weight.act_quant_kwargs.mapping_type = torchao.MappingType.ASYMMETRIC
    assert error(fast(x), model(x)) < BOUND < error(before, model(x))


@each_config
def test_a_torchao_model_in_bfloat16(config):
    model, x = quantized(config, torch.bfloat16), torch.randn(12, 64, dtype=torch.bfloat16)
    fast = firesteel.compile(lambda x: model(x), strict=True)
    assert error(fast(x), model(x)) < 0.02 and prepared_dtypes(fast, larger_than=256) == {torch.int8}


@each_config
def test_a_torchao_model_has_eagers_gradients(config):
    model, x = quantized(config), torch.randn(5, 64, requires_grad=True)
    with torch.enable_grad():
        got, want = compiled("direct", model)(x), model(x)
        assert got.requires_grad == want.requires_grad == (config == "Int8WeightOnlyConfig")  # rounding ends them
        if want.requires_grad:
            got, want = (torch.autograd.grad(y.square().sum(), x)[0] for y in (got, want))
    assert error(got, want) < BOUND


@each_config
def test_a_torchao_model_is_saved_as_bytes(config, tmp_path):
    model, x, path = quantized(config), torch.randn(7, 64), tmp_path / "model.firesteel"
    fast = compiled("direct", model)
    want = fast(x)
    fast.save(path)
    assert torch.equal(firesteel.load(path, strict=True)(x), want)
    held = firesteel.saved.file.read(str(path)).weights.values()
    assert {x.dtype for x in held if x.numel() > 256} == {torch.int8}


class Scaled(torch.Tensor):
    """A wrapper that works below autograd, on operators."""

    def __new__(cls, inner, factor):
        return cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)

    def __init__(self, inner, factor):
        self.inner, self.factor = inner, factor

    def __tensor_flatten__(self):
        return ["inner"], self.factor

    @staticmethod
    def __tensor_unflatten__(tensors, factor, *_):
        return Scaled(tensors["inner"], factor)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten.linear.default or torch.is_inference_mode_enabled()
        if func is torch.ops.aten.t.default:
            return Scaled(args[0].inner.t(), args[0].factor)
        return func(*tree_map_only(Scaled, lambda x: x.inner * x.factor, args), **kwargs or {})


@pytest.mark.parametrize("factor", [torch.tensor(3.0), 3.0])
def test_any_wrapper_is_traced_through_its_operators(factor):
    w, x = Scaled(torch.randn(5, 8), 2.0), torch.randn(3, 8)

    def program(x):
        return F.linear(x, w) + w.shape[0] + w[:, 0]

    fast = firesteel.compile(program, strict=True)
    for change in (lambda: None, lambda: w.inner.add_(1), lambda: setattr(w, "factor", factor)):
        change()
        torch.testing.assert_close(fast(x), program(x))


def test_a_wrapper_that_autograd_may_see_or_that_is_passed_or_returned_runs_in_pytorch():
    w, x = Scaled(torch.randn(5, 8), 2.0), torch.randn(3, 8)
    fast = firesteel.compile(lambda x: F.linear(x, w), (x,))
    with torch.enable_grad(), pytest.warns(firesteel.FallbackWarning, match="Scaled in grad mode"):
        assert fast(x.requires_grad_()).requires_grad
    with pytest.warns(firesteel.FallbackWarning, match="a Scaled"):
        assert firesteel.compile(lambda: w.t())().factor == 2
    with pytest.warns(firesteel.FallbackWarning, match="a Scaled"):
        torch.testing.assert_close(firesteel.compile(lambda w: w + 1)(w), w + 1)
