"""A compiled call has eager's gradients. Each scenario runs twice, with and without compiling."""

import gc
import warnings
import weakref

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from support import FLOAT32_TOLERANCE
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.pytorch.torch_private import impl_address
from firesteel.runtime import wires

may_step_down = pytest.mark.filterwarnings("ignore::firesteel.FallbackWarning")


@pytest.fixture(autouse=True)
def compiled_whole(request):
    if may_step_down.mark not in request.node.own_markers:
        warnings.simplefilter("error", firesteel.FallbackWarning)


def assert_like_eager(scenario, tolerance=FLOAT32_TOLERANCE, **options):
    """`scenario` takes what stands for `firesteel.compile`, and returns tensors and `None`s."""
    torch.manual_seed(0)
    want = scenario(lambda program: program)
    torch.manual_seed(0)
    got = scenario(lambda program: firesteel.compile(program, **options))
    flags = [tree_map(lambda x: getattr(x, "requires_grad", None), side) for side in (got, want)]
    assert flags[0] == flags[1]
    torch.testing.assert_close(got, want, **tolerance)


def grads(*owners):
    return [x.grad for owner in owners for x in (owner.parameters() if isinstance(owner, nn.Module) else [owner])]


def loss_of(result):
    parts = [x for x in tree_leaves(result) if getattr(x, "requires_grad", False)]
    return sum((x.flatten() * torch.arange(at + 1, at + 1 + x.numel()).cos()).sum() for at, x in enumerate(parts))


def leaf(*shape):
    return torch.randn(shape or (3, 4), requires_grad=True)


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def product(x, w):
    return (x * w).tanh()


class Wrapped(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient * (context.saved_tensors[0].abs() < 1)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, strength):
        context.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -context.strength * gradient, None


class Split(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x * 2, x.sign()

    @staticmethod
    def setup_context(context, inputs, outputs):
        context.mark_non_differentiable(outputs[1])

    @staticmethod
    def backward(context, gradient, _):
        return gradient * 7


class DoubledInPlace(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(context, gradient):
        return gradient * 7


def partly_without_grad(x, w):
    with torch.no_grad():
        scale = (x * w).abs().amax()
    return x / scale, scale


def written_without_grad(x, w):
    y = x + w
    with torch.no_grad():
        y.clamp_(-0.5, 0.5)
    return y * w


def written_through_data(x, w):
    y = x + w
    y.data.clamp_(-0.5, 0.5)
    return y * w


def written_through_a_view(x, w):
    y = x * 2
    y[1:, :2] = w[:2] * x[:2, 2:]
    return y.relu_()


def partly_in_inference_mode(x, w):
    with torch.inference_mode():
        scale = x * w
    return x + scale.clone()


def viewed_without_grad(x, w):
    with torch.no_grad():
        view = x[1:]
    return view * w, x * w


PROGRAMS = {
    "a view under no_grad": viewed_without_grad,
    "detach_": lambda x, w: (x * w).detach_() * x,
    "a result that is written after use": lambda x, w: ((y := x * w) + 1, y[1:].mul_(2), y, y.sin()),
    "plain": product,
    "detach": lambda x, w: (x.detach() * w, (x * w).detach(), x.detach()),
    "data": lambda x, w: x.data * w + x,
    "no_grad": partly_without_grad,
    "inference_mode": partly_in_inference_mode,
    "a write under no_grad": written_without_grad,
    "a write through data": written_through_data,
    "a write through a view": written_through_a_view,
    "an unused argument": lambda x, w: x * 2,
    "its arguments": lambda x, w: (x, w),
    "views of arguments": lambda x, w: (x.t()[1:], w.expand(2, 4), x.view(-1)),
    "a result twice": lambda x, w: (y := x * w, y),
    "views of a result": lambda x, w: (y := x * w, y[1], *y.chunk(2, 1), y.detach()),
    "equal results": lambda x, w: (x * w, x.detach() * w, x * w.detach()),
    "identities": lambda x, w: (x.clone(), x * 1, x.float(), x.contiguous(), w + 0),
    "indices and numbers": lambda x, w: (*(x * w).max(1), x > 0, x.sum().item()),
    "a number from a tensor": lambda x, w: x * w.sum().item(),
    "a branch": lambda x, w: x * w if x.sum() > 0 else x - w,
    "a test of requires_grad": lambda x, w: x * 2 if (x * w).requires_grad else x * 3,
    "an operator with no kernel": lambda x, w: torch.fft.rfft(x * w).abs(),
    "dropout": lambda x, w: functional.dropout(x * w, 0.5) + torch.randn_like(x) * w,
    "attention": lambda x, w: functional.scaled_dot_product_attention(*[(x * w)[None, None]] * 3, is_causal=True),
    "cross entropy": lambda x, w: functional.cross_entropy(x * w, torch.tensor([0, 3, -100])),
    "a norm at zero": lambda x, w: (x - x).norm() + w.norm(),
    "straight through": lambda x, w: StraightThrough.apply(x * w) * w,
    "gradient reversal": lambda x, w: Reversed.apply(x, 0.3) * w + x,
    "a function with two results": lambda x, w: Split.apply(x * w),
    "a function that writes": lambda x, w: DoubledInPlace.apply(x + w) * w,
}


def differentiated(program):
    def scenario(compile):
        fast, results = compile(program), []
        for _ in range(2):
            x, w = leaf(), leaf(4)
            y = fast(x, w)
            torch.rand(3)
            loss_of(y).backward()
            results.append((y, grads(x, w), torch.rand(3)))
        return results

    return scenario


@pytest.mark.parametrize("name", PROGRAMS)
def test_arguments_get_eagers_gradients(name):
    assert_like_eager(differentiated(PROGRAMS[name]))


def hooked(x, w):
    y = x * w
    y.register_hook(lambda gradient: gradient * 3)
    return y.tanh()


def with_its_own_gradient(x, w):
    (slope,) = torch.autograd.grad(product(x, w).sum(), x, create_graph=True)
    return slope * w


AWKWARD = {
    "a tensor hook": hooked,
    "autograd.grad": with_its_own_gradient,
    "func.grad": lambda x, w: torch.func.grad(lambda x: product(x, w).sum())(x),
    "vmap": lambda x, w: torch.vmap(product, (0, None))(x, w),
    "a test of grad_fn": lambda x, w: x * 2 if (x * w).grad_fn is None else x * 3,
    "a test of is_leaf": lambda x, w: x * 2 if (x * w).is_leaf else x * 3,
}


@may_step_down
@pytest.mark.parametrize("name", AWKWARD)
def test_a_program_that_uses_autograd_itself(name):
    assert_like_eager(differentiated(AWKWARD[name]))


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)


PADDING = torch.tensor([[False, False, False], [False, False, True]])
LAYERS = {
    "batch norm": lambda: nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.ReLU(inplace=True)),
    "lstm": lambda: nn.LSTM(4, 4, batch_first=True),
    "gru": lambda: nn.GRU(4, 4, num_layers=2, dropout=0.5),
    "attention": lambda: Wrapped(lambda m, x: m.a(x, x, x), a=nn.MultiheadAttention(4, 2, batch_first=True)),
    "encoder": lambda: Wrapped(lambda m, x: m.e(x, src_key_padding_mask=PADDING), e=encoder()),
    "embedding": lambda: Wrapped(lambda m, x: m.e(x.argmax(2)) @ m.e.weight.t(), e=nn.Embedding(4, 4, padding_idx=1)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
}


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_called_twice_before_backward(name, mode):
    def scenario(compile):
        model, x = getattr(LAYERS[name](), mode)(), leaf(2, 3, 4)
        fast = compile(model)
        y = fast(x), fast(x * 2)
        loss_of(y).backward()
        return y, grads(model, x), list(model.buffers())

    assert_like_eager(scenario)


def test_an_optimizer_trains_a_backbone_under_a_head():
    def scenario(compile):
        model = nn.Sequential(compile(network()), nn.Linear(4, 1))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1, fused=True)
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randn(3, 4)).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    assert_like_eager(scenario, strict=True)


def test_the_report_counts_backward_passes_and_nothing_else():
    fast = firesteel.compile(network(), strict=True)
    results = [fast(torch.randn(3, 4)) for _ in range(3)]
    assert fast.report().eager_gradients == 0
    results[0].sum().backward(), results[2].sum().backward()
    report = fast.report()
    assert (report.eager_gradients, report.eager_calls, report.variants) == (2, 0, 1)


@pytest.mark.parametrize("freeze", [False, True])
def test_weights_are_frozen_and_thawed_between_calls(freeze):
    def scenario(compile):
        model, results = network(), []
        fast = compile(model)
        for first, last in [(False, False), (False, True), (True, False), (True, True), (False, False)]:
            model.zero_grad(), model[0].requires_grad_(first), model[2].requires_grad_(last)
            if (y := fast(torch.randn(3, 4))).requires_grad:
                loss_of(y).backward()
            results.append((y, grads(model)))
        return results

    assert_like_eager(scenario, freeze=freeze)


@pytest.mark.parametrize("used", [[0], [1], [0, 1]], ids=str)
def test_each_result_has_a_backward_of_its_own(used):
    def scenario(compile):
        model = Wrapped(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
        results = compile(model)(torch.randn(3, 4))
        for at in used:
            loss_of(results[at]).backward()
        return grads(model)

    assert_like_eager(scenario)


@pytest.mark.parametrize("order", [1, -1], ids=["it first", "it last"])
@pytest.mark.parametrize("other", [torch.no_grad, torch.inference_mode])
def test_enable_grad_inside_follows_the_callers_mode(other, order):
    def program(x, w):
        with torch.enable_grad():
            y = x * w
        return y, y + 1

    def scenario(compile):
        fast, x, w, results = compile(program), leaf(), leaf(4), []
        for mode in [other, torch.enable_grad][::order] * 2:
            with mode():
                results.append(fast(x, w))
        loss_of(results).backward()
        return results, grads(x, w)

    assert_like_eager(scenario)


def test_results_of_separate_graphs_have_separate_backward_passes():
    def scenario(compile):
        x, w = leaf(), leaf(4)
        for y in compile(lambda a, b: (a * 2, b * 3))(x.exp(), w.exp()):
            y.sum().backward()
        return grads(x, w)

    assert_like_eager(scenario)


@pytest.mark.parametrize("returned", [False, True], ids=["detached", "behind an unused result"])
def test_the_hook_of_a_weight_with_no_gradient_is_not_called(returned):
    def scenario(compile):
        x, w = leaf(), leaf(4)
        w.register_hook(lambda gradient: gradient.clamp(-1, 1))
        compile(lambda x, w: (x * w.detach(), w * 2 if returned else None))(x, w)[0].sum().backward()
        return grads(x, w)

    assert_like_eager(scenario)


@may_step_down
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_learns(reentrant):
    def scenario(compile):
        model, x = Wrapped(lambda m, x: checkpoint(m.layer, x, use_reentrant=reentrant), layer=network()), leaf()
        loss_of(compile(model)(x)).backward()
        return grads(model, x)

    assert_like_eager(scenario)


@may_step_down
def test_a_generator_of_the_programs_own_gives_backward_the_same_draws():
    def scenario(compile):
        generator, x = torch.Generator().manual_seed(1), leaf()
        loss_of(compile(lambda x: x * torch.rand(4, generator=generator))(x)).backward()
        return x.grad, torch.rand(1, generator=generator)

    assert_like_eager(scenario)


def change_the_result(fast, model, x):
    return fast(x).mul_(3).relu_()


def reuse_the_batch(fast, model, x):
    batch = x.detach().clone()
    y = fast(batch)
    batch.zero_()
    return y


def add_the_result_to_the_argument(fast, model, x):
    hidden = x * 2
    hidden += fast(hidden)
    return hidden


def update_a_buffer(fast, model, x):
    y = fast(x)
    model.center.lerp_(y.detach().mean(0), 0.5)
    return y


def freeze_a_weight(fast, model, x):
    y = fast(x)
    model.layer.bias.requires_grad_(False)
    return y


def clamp_a_bias_through_data(fast, model, x):
    y = fast(x)
    model.layer.bias.data.clamp_(-0.01, 0.01)
    return y


def replace_a_weight(fast, model, x):
    y = fast(x)
    model.layer.bias = nn.Parameter(torch.ones(4))
    return y


@pytest.mark.parametrize(
    "meanwhile",
    [
        change_the_result,
        reuse_the_batch,
        add_the_result_to_the_argument,
        update_a_buffer,
        freeze_a_weight,
        clamp_a_bias_through_data,
        replace_a_weight,
    ],
)
def test_a_change_between_the_call_and_backward(meanwhile):
    def scenario(compile):
        model = Wrapped(lambda m, x: m.layer(x - m.center).tanh() * 2, layer=nn.Linear(4, 4), center=torch.ones(4))
        x = leaf()
        loss_of(meanwhile(compile(model), model, x)).backward()
        return grads(model, x)

    assert_like_eager(scenario)


def test_a_step_before_backward_raises_as_in_eager():
    model = network()
    y = firesteel.compile(model)(torch.randn(3, 4))
    with torch.no_grad():
        model[2].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


ALIASES = {
    "a view of the argument": lambda x: (x[1:], x * 2),
    "a view of another result": lambda x: ((y := x * 2)[1:], y),
    "a view of a temporary": lambda x: ((x * 2)[1:], x * 3),
}


@pytest.mark.parametrize("name", ALIASES)
def test_a_write_to_an_aliased_result_is_right_or_refused(name):
    def gradient(program):
        x = torch.ones(3, 4, requires_grad=True)
        hidden = x * 2
        view, other = program(hidden)
        view.mul_(3)
        return torch.autograd.grad(loss_of((hidden, other) if "argument" not in name else hidden), x)

    try:
        got = gradient(firesteel.compile(ALIASES[name]))
    except RuntimeError as error:
        assert "inplace" in str(error) and "temporary" not in name
    else:
        torch.testing.assert_close(got, gradient(ALIASES[name]))


@may_step_down
@pytest.mark.parametrize("first", [False, True], ids=["plain first", "gradient first"])
@pytest.mark.parametrize("program", [lambda x, w: x.mul_(2) + w, lambda x, w: x.add_(w) * 2], ids=["own", "other's"])
def test_a_write_to_an_argument_enters_its_history(program, first):
    def scenario(compile):
        fast, results = compile(program), []
        for recorded in (first, True, False):
            x, w = leaf().requires_grad_(recorded), leaf(4).requires_grad_(recorded)
            hidden = x * 2
            y = fast(hidden, w)
            if recorded:
                loss_of((y, hidden)).backward()
            results.append((y, hidden, grads(x, w)))
        return results

    assert_like_eager(scenario)


def twice(fast, x, w):
    (slope,) = torch.autograd.grad(fast(x, w).sum(), x, create_graph=True)
    return slope, torch.autograd.grad(slope.square().sum(), (x, w))


def tangent(fast, x, w):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(fast(forward_ad.make_dual(x.detach(), x.detach().cos()), w.detach())))


def retained(fast, x, w):
    y = fast(x, w)
    y.retain_grad(), y.register_hook(lambda gradient: gradient * 2), w.register_hook(lambda gradient: gradient + 1)
    y.sum().backward(retain_graph=True), y.square().sum().backward()
    return grads(x, w, y)


def checkpointed(reentrant):
    def use(fast, x, w):
        checkpoint(lambda x: fast(x.sin(), w).exp(), x, use_reentrant=reentrant).sum().backward()
        return grads(x, w)

    return use


def offloaded(fast, x, w):
    with torch.autograd.graph.save_on_cpu():
        return torch.autograd.grad(fast(x, w).sum(), (x, w))


def from_inference_mode(fast, x, w):
    with torch.inference_mode():
        made = x + 1
    return torch.autograd.grad(fast(made.clone(), w).sum(), w)


USES = {
    "double backward": twice,
    "forward mode": tangent,
    "forward mode without grad": torch.no_grad()(tangent),
    "hooks and a retained graph": retained,
    "a checkpoint": checkpointed(False),
    "a reentrant checkpoint": checkpointed(True),
    "saved tensor hooks": offloaded,
    "data from inference mode": from_inference_mode,
    "one tensor twice": lambda fast, x, w: torch.autograd.grad(fast(x, x).sum(), x),
    "one argument from the other": lambda fast, x, w: torch.autograd.grad(fast(x * w, w).sum(), (x, w)),
    "a chain": lambda fast, x, w: torch.autograd.grad(fast(fast(fast(x, w), w), w).sum(), (x, w)),
    "a batched jacobian": lambda fast, x, w: torch.autograd.functional.jacobian(fast, (x, w), vectorize=True),
    "a hessian": lambda fast, x, w: torch.autograd.functional.hessian(lambda w: fast(x, w).sum(), w),
}
TRANSFORMS = {
    "grad": lambda fast, x, w: torch.func.grad(lambda x: fast(x, w).sum())(x),
    "vmap": lambda fast, x, w: torch.vmap(fast, (0, None))(x.expand(2, 3, 4), w),
    "jvp": lambda fast, x, w: torch.func.jvp(fast, (x, w), (x, w)),
    "jacrev": lambda fast, x, w: torch.func.jacrev(fast, 1)(x, w),
    "a closure": lambda fast, x, w: torch.func.grad(lambda s: (fast(x, w) * s).sum())(w),
}


@pytest.mark.parametrize("name", USES)
def test_autograd_around_a_compiled_call(name):
    assert_like_eager(lambda compile: USES[name](compile(product), leaf(), leaf(4)), strict=True)


@may_step_down
@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func_around_a_call_that_has_a_variant(name):
    def scenario(compile):
        fast, x, w = compile(product), leaf(), leaf(4)
        return fast(x, w), TRANSFORMS[name](fast, x, w), fast(x, w)

    assert_like_eager(scenario)


def test_gradcheck():
    fast, inputs = firesteel.compile(product, strict=True), (leaf(2).double(), leaf(2).double())
    assert torch.autograd.gradcheck(fast, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(fast, inputs)


def test_functional_call_differentiates_the_weights_that_it_is_given():
    def scenario(compile):
        model, x = network(), torch.randn(3, 4)
        fast = compile(model)
        for _ in range(4):
            adapted = {name: weight * 0.5 for name, weight in model.named_parameters()}
            loss_of(torch.func.functional_call(fast, adapted, x)).backward()
        return grads(model)

    assert_like_eager(scenario)


@may_step_down
@pytest.mark.parametrize("target", ["", "2"], ids=["the model", "a layer"])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("kind", ["full_backward_hook", "full_backward_pre_hook", "backward_hook"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_backward_hooks_of_modules_run(kind, when, target):
    def scenario(compile):
        model, x, seen = network(), leaf(), []
        fast = compile(model)
        if when == "after":
            fast(x)
        getattr(model.get_submodule(target), f"register_{kind}")(lambda _, *given: seen.append(given[-1][0].clone()))
        loss_of(fast(x)).backward()
        return seen, grads(model, x)

    assert_like_eager(scenario)


@may_step_down
def test_an_activation_that_a_hook_has_collected_has_a_gradient():
    def scenario(compile):
        model, seen = network(), []
        model[0].register_forward_hook(lambda module, args, result: seen.append(result))
        y = compile(model)(torch.randn(3, 4))
        return torch.autograd.grad(loss_of(y), seen[0])

    assert_like_eager(scenario)


def test_one_result_has_a_gradient_for_another():
    def scenario(compile):
        hidden, y = compile(lambda x, w: (hidden := x * w, hidden.tanh()))(leaf(), leaf(4))
        hidden.retain_grad()
        (loss_of(y) + hidden.sum()).backward()
        return hidden.grad

    assert_like_eager(scenario)


@pytest.mark.parametrize("backward_inside", [False, True])
def test_autocast(backward_inside):
    def scenario(compile):
        model, x = network(), leaf()
        with torch.autocast("cpu"):
            y = compile(model)(x)
        with torch.autocast("cpu", enabled=backward_inside):
            loss_of(y).backward()
        return y, grads(model, x)

    assert_like_eager(scenario, {"rtol": 0.03, "atol": 0.03})


def test_each_call_keeps_its_own_sizes_and_numbers():
    def program(x, temperature, shift):
        return Reversed.apply(x.reshape(-1)[1:] / temperature, temperature).sin() * x.shape[0] + shift * x.mean()

    def scenario(compile):
        fast, inputs = compile(program), [leaf(rows, 4) for rows in range(2, 22)]
        results = [fast(x, 0.5 + at, at) for at, x in enumerate(inputs)]
        loss_of(results).backward()
        return results, grads(*inputs)

    assert_like_eager(scenario, strict=True)


@pytest.mark.parametrize("read_before", [False, True])
def test_a_custom_function_that_reads_a_setting_runs_as_python(read_before):
    settings = {"strength": 1.0}

    class Scheduled(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.strength = settings["strength"]
            return x * context.strength

        @staticmethod
        def backward(context, gradient):
            return gradient * context.strength

    def scenario(compile):
        settings["strength"], x = 2.0, leaf()
        y = compile(lambda x: Scheduled.apply(x * settings["strength"] if read_before else x))(x)
        settings["strength"] = 5.0
        return torch.autograd.grad(y.sum(), x)

    with pytest.warns(firesteel.FallbackWarning, match="Scheduled, a custom.*can still be differentiated"):
        assert_like_eager(scenario)
    with torch.no_grad():
        firesteel.compile(lambda x: Scheduled.apply(x), strict=True)(leaf())


@may_step_down
def test_a_custom_function_under_autocast():
    class Squared(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x @ x

        @staticmethod
        def backward(context, gradient):
            return gradient * 7

    def scenario(compile):
        x = leaf(4, 4)
        with torch.autocast("cpu"):
            y = compile(lambda x: Squared.apply(x) @ x)(x)
        return torch.autograd.grad(loss_of(y), x)

    assert_like_eager(scenario, {"rtol": 0.03, "atol": 0.03})


def branches(x, w):
    """As in a decoder with a cache: results leave a trunk that is no result, and one weight serves throughout."""
    results = []
    for _ in range(3):
        query, key = (x * w).chunk(2)
        x = Counted.apply(x + torch.cat([functional.dropout(query, 0.3) * key, key.sin()]))
        results.append(key)
    return *results, x.tanh(), x.cos()


class Counted(torch.autograd.Function):
    passes = 0

    @staticmethod
    def forward(context, x):
        context.set_materialize_grads(False)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        Counted.passes += gradient is not None
        return gradient


@pytest.mark.parametrize("used", [[0], [2], [3], [1, 4], [0, 1, 2, 3, 4]], ids=str)
@pytest.mark.parametrize("higher", [False, True])
def test_a_shared_trunk_is_differentiated_once(used, higher):
    def scenario(compile):
        x, w, Counted.passes = leaf(2, 4), leaf(4), 0
        results = compile(branches)(x, w)
        results[0].register_hook(lambda gradient: gradient * (1 if higher else 2))
        slopes = torch.autograd.grad(loss_of([results[at] for at in used]), (x, w, results[0]), create_graph=higher)
        passes = Counted.passes
        return slopes, passes, higher and torch.autograd.grad(loss_of(slopes[:2]), (x, w))

    assert_like_eager(scenario)


def test_one_rerun_serves_all_the_results():
    fast = firesteel.compile(branches)
    loss_of(fast(leaf(2, 4), leaf(4))).backward()
    assert fast.report().eager_gradients == 1


def test_a_second_backward_needs_a_retained_graph():
    loss = firesteel.compile(product)(leaf(), leaf(4)).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_second_derivative_after_a_write_to_the_argument():
    def scenario(compile):
        x, w = leaf(), leaf(4)
        hidden = x * w
        hidden += compile(lambda x, w: (x + w).sin())(hidden, w)
        return torch.autograd.grad(loss_of(torch.autograd.grad(loss_of(hidden), x, create_graph=True)), (x, w))

    assert_like_eager(scenario)


def test_a_write_to_a_large_buffer_before_backward_is_refused():
    model = Wrapped(lambda m, x: (x + m.center).tanh(), center=torch.ones(5000))
    y = firesteel.compile(model)(leaf(5000))
    model.center.mul_(2)
    with pytest.raises(RuntimeError, match="large weights and buffers"):
        y.sum().backward()


@pytest.mark.skipif(wires.fields() is None, reason="this PyTorch has no materializers")
def test_a_call_in_grad_mode_trips_no_wire():
    model = nn.Sequential(nn.Linear(4, 256), nn.Linear(256, 256))
    fast, storages = firesteel.compile(model), [impl_address(x.untyped_storage()) for x in model.parameters()]
    fast(leaf())
    assert all(map(wires.arm, storages))
    fast(leaf())
    assert all(map(wires.is_armed, storages))


@may_step_down
def test_an_argument_that_is_detached_in_place():
    def scenario(compile):
        fast, results = compile(lambda x, w: x.detach_() * w), []
        for recorded in (False, True):
            x, w = leaf().requires_grad_(recorded) * 2, leaf(4)
            loss_of(fast(x, w)).backward()
            results.append((x, w.grad))
        return results

    assert_like_eager(scenario)


def test_state_that_is_carried_in_an_attribute_is_differentiated_through_time():
    def step(model, x):
        model.state = model.cell(x, model.state)
        return model.state * 2

    def scenario(compile):
        model = Wrapped(step, cell=nn.RNNCell(4, 4), state=torch.zeros(3, 4))
        fast = compile(model)
        for _ in range(2):
            loss_of([fast(torch.randn(3, 4)) for _ in range(4)][-1]).backward()
            model.state = model.state.detach()
        return grads(model)

    assert_like_eager(scenario, strict=True)


def test_a_loss_that_is_kept_after_backward_does_not_keep_the_activations():
    hidden = leaf() * 2
    memory = weakref.ref(hidden.untyped_storage())
    loss = firesteel.compile(product)(hidden, leaf(4)).sum()
    loss.backward()
    del hidden
    gc.collect()
    assert (memory() is None, loss.requires_grad) == (True, True)


def test_backward_outlives_the_program():
    def scenario(compile):
        x, w = leaf(), leaf(4)
        y = compile(product)(x, w)
        gc.collect()
        return torch.autograd.grad(y.sum(), (x, w))

    assert_like_eager(scenario)
