"""The `torch.compile` entry point."""

import copy
import gc
import sys
import weakref

import pytest
import torch
from support import assert_calls_match, assert_same
from torch import nn

import firesteel
from firesteel.runtime import watchpoints

pytestmark = pytest.mark.filterwarnings("error::firesteel.FallbackWarning")


def wave(x):
    return x.sin() + 1


def small_model():
    return nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 4))


def test_report_adds_up_graphs_until_a_reset(compile_with_backend):
    def f(x):
        y = wave(x)
        torch._dynamo.graph_break()
        return y.cos()

    assert_calls_match(compile_with_backend(f, strict=True), f, torch.randn(8))
    report = firesteel.backend_report()
    assert (report.variants, report.kernels, report.fallbacks) == (2, 2, ())
    torch.compiler.reset()
    assert firesteel.backend_report().variants == 0


@pytest.mark.parametrize("tags", {False, watchpoints.DICT_TAGS})
def test_steady_call_runs_none_of_our_python(compile_with_backend, monkeypatch, tags):
    monkeypatch.setattr(watchpoints, "DICT_TAGS", tags)
    compiled, x, modules = compile_with_backend(wave), torch.randn(8), []
    compiled(x)
    sys.setprofile(lambda frame, *_: modules.append(frame.f_globals["__name__"]))
    try:
        compiled(x)
    finally:
        sys.setprofile(None)
    assert modules and not [name for name in modules if name.startswith("firesteel")]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"options": {"fast": True}}, "no option 'fast'"), ({"mode": "max-autotune"}, "no mode 'max-autotune'"),
     ({"options": {"dynamic": True}}, "torch.compile itself")],
)  # fmt: skip
def test_bad_settings_are_named(compile_with_backend, keywords, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(wave, backend="firesteel", **keywords)(torch.randn(8))


def test_strict_error_reaches_the_user_and_names_the_line(compile_with_backend):
    with pytest.raises(firesteel.UnsupportedError, match=r"linalg_qr \(test_backend\.py:\d+"):
        compile_with_backend(lambda x: torch.linalg.qr(x).R, strict=True)(torch.randn(4, 4))


@pytest.mark.parametrize(("dynamic", "variants"), [(None, 2), (True, 1)])
def test_symbolic_sizes_follow_dynamos(compile_with_backend, dynamic, variants):
    def f(x):
        return wave(x).sum(1) / x.shape[1]

    compiled = compile_with_backend(f, dynamic=dynamic, strict=True)
    for size in (8, 9, 10, 30):
        assert_calls_match(compiled, f, torch.randn(3, size))
    assert firesteel.backend_report().variants == variants


def test_changing_float_is_not_compiled_in(compile_with_backend):
    def f(x, scale):
        return x * scale + scale / 2

    compiled = compile_with_backend(f, strict=True)
    for scale in (0.5, 1.5, 2.5, 3.5):
        assert_calls_match(compiled, f, torch.randn(8), scale)
    assert firesteel.backend_report().variants == 2


@torch.no_grad()
def test_one_graph_serves_many_modules_and_holds_none(compile_with_backend):
    models, x = [small_model() for _ in range(3)], torch.randn(2, 64)
    run = compile_with_backend(lambda model, x: model(x), strict=True)
    for at in (0, 1, 2, 0, 1):
        assert_same(run(models[at], x), models[at](x))
    assert firesteel.backend_report().variants == 1
    weights = [weakref.ref(model[0].weight) for model in models]
    del models
    gc.collect()
    assert [weight() for weight in weights] == [None] * 3


def test_generation_gives_eagers_tokens_without_a_variant_for_each(compile_with_backend):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=99, initializer_range=0.5)
    model, prompt = GPT2LMHeadModel(config).eval(), torch.tensor([[1, 11, 6, 14, 3]])
    settings = {"max_new_tokens": 10, "do_sample": False, "pad_token_id": 0, "attention_mask": torch.ones_like(prompt)}
    want = model.generate(prompt, **settings)
    model.forward = compile_with_backend(model.forward, strict=True)
    assert torch.equal(model.generate(prompt, **settings), want)
    assert firesteel.backend_report().variants <= 3


def mlp():
    return small_model(), torch.randn(6, 64)


def cnn():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 4)
    return nn.Sequential(*layers), torch.randn(6, 2, 8, 8)


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(40, 4)), torch.randn(6, 5, 8)


@pytest.mark.parametrize("make", [mlp, cnn, transformer])
def test_training_follows_eagers_loss(compile_with_backend, make):
    (model, x), labels = make(), torch.randint(4, (6,))
    twin = copy.deepcopy(model)

    def losses(model, run):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for _ in range(20):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(run(x), labels)
            loss.backward()
            optimizer.step()
            yield loss.detach()

    assert_same(list(losses(model, compile_with_backend(model))), list(losses(twin, twin)), rtol=1e-3, atol=1e-4)
    assert_same(model.state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-4)
    report = firesteel.backend_report()
    assert (report.variants, report.eager_calls) == (2, 0)


def test_gradients_flow_where_the_graph_turns_them_on(compile_with_backend):
    def f(x):
        with torch.enable_grad():
            return wave(x)

    x = torch.randn(8, requires_grad=True)
    with torch.no_grad():
        y = compile_with_backend(f)(x)
    y.sum().backward()
    assert_same(x.grad, x.detach().cos())


def test_grad_mode_that_a_graph_sets_stays_set(compile_with_backend):
    def f(x):
        torch.set_grad_enabled(False)
        return wave(x)

    compiled = compile_with_backend(f)
    for _ in range(2):
        with torch.enable_grad():
            compiled(torch.randn(8))
            assert not torch.is_grad_enabled()


def test_assert_in_a_graph_is_checked_at_each_call(compile_with_backend):
    def f(x):
        torch._assert_async((x > 0).all(), "not positive")
        return x.log()

    compiled = compile_with_backend(f)
    assert_calls_match(compiled, f, torch.rand(8) + 1)
    with pytest.raises(RuntimeError, match="not positive"):
        compiled(-torch.rand(8))


def test_vmap_is_compiled(compile_with_backend):
    def f(x):
        return torch.vmap(lambda row: row / row.sum())(x)

    assert_calls_match(compile_with_backend(f, strict=True), f, torch.rand(3, 8))


def test_cond_takes_each_branch(compile_with_backend, recwarn):
    def f(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    compiled = compile_with_backend(f)
    for x in (torch.rand(8), -torch.rand(8)):
        assert_same(compiled(x), x.sin() if x.sum() > 0 else x.cos())


def test_other_device_runs_in_pytorch(compile_with_backend):
    with pytest.warns(firesteel.FallbackWarning, match="meta"):
        assert compile_with_backend(wave)(torch.empty(8, device="meta")).is_meta
    assert firesteel.backend_report().eager_calls == 1


class Tagged(torch.Tensor):
    pass


def test_subclass_keeps_its_type(compile_with):
    x = torch.randn(8).as_subclass(Tagged)
    with pytest.warns(firesteel.FallbackWarning, match="Tagged"):
        result = compile_with(wave)(x)
    assert type(result) is Tagged and torch.allclose(result, wave(x))


def test_directly_compiled_function_can_be_called_under_torch_compile(compile_with_backend):
    inner = firesteel.compile(wave)
    outer = compile_with_backend(lambda x: inner(x * 2) - 1)
    for _ in range(2):
        assert_calls_match(outer, lambda x: wave(x * 2) - 1, torch.randn(8))
        inner(torch.randn(8))


def test_adams_update_needs_no_fallback(compile_with_backend):
    weights = [torch.ones(4, requires_grad=True) for _ in range(2)]
    ours, eager = (torch.optim.Adam([w], 0.1) for w in weights)
    for step, w in zip((compile_with_backend(ours.step, strict=True), eager.step), weights, strict=True):
        for scale in (1, -2, 3):
            w.grad = torch.arange(4.0) * scale
            step()
    torch.testing.assert_close(*weights)
