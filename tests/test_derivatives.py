"""Programs that differentiate: forces, `torch.func`, and the history that their results are left with."""

import copy
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad, functional, grad
from torch.testing import assert_close

import firesteel


@pytest.fixture
def net():
    return nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 2), nn.Softplus())


def flags(tree):
    return [(x.requires_grad, x.is_leaf) for x in torch.utils._pytree.tree_leaves(tree) if x is not None]


def check(program, *shapes):
    fast = firesteel.compile(program, strict=True)
    for _ in range(2):
        given = [torch.randn(shape) for shape in shapes]
        copies = copy.deepcopy(given)
        got, wanted = fast(*given), program(*copies)
        assert_close(got, wanted)
        assert flags((got, given)) == flags((wanted, copies))
        assert_close([x.grad for x in given], [x.grad for x in copies])
    assert fast.report().variants == 1 and not fast.report().fallbacks


class Potential(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, positions):
        with torch.enable_grad():
            energy = self.net(positions.requires_grad_()).sum()
            return energy, -grad(energy, positions, create_graph=self.training)[0]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_forces_for_any_number_of_atoms(net, mode):
    model = Potential(net).eval()
    fast = firesteel.compile(model, strict=True, dynamic=True)
    for atoms in (4, 7, 30):
        with mode():
            got, wanted = fast(x := torch.randn(atoms, 3)), model(x.detach())
        assert_close(got, wanted)
        assert x.requires_grad and flags(got) == flags(wanted)
        with pytest.raises(RuntimeError, match="a second time"):
            got[0].backward()
    assert fast.report().variants == 1 and all(p.grad is None for p in net.parameters())


def test_the_caller_may_train_on_compiled_forces(net):
    model, found = Potential(net), []
    for program in (model, firesteel.compile(model, strict=True)):
        net.zero_grad()
        energy, forces = program(x := torch.linspace(-1, 1, 12).reshape(4, 3))
        (energy + forces.square().sum()).backward()
        found.append([x.grad, *(p.grad for p in net.parameters())])
    assert_close(*found)


TRANSFORMS = {
    "grad": lambda f: func.grad_and_value(lambda x: f(x).sum()),
    "vmap": lambda f: lambda x: func.vmap(f)(x.outer(x)),
    "jacrev": func.jacrev,
    "jacfwd": func.jacfwd,
    "hessian": func.hessian,
    "jvp": lambda f: lambda x: func.jvp(f, (x,), (x.cos(),)),
    "vjp": lambda f: lambda x: func.vjp(f, x)[1](x[:2]),
    "laplacian": lambda f: lambda x: func.vmap(func.hessian(lambda y: f(y)[0]))(x.outer(x)).diagonal(0, 1, 2).sum(1),
    "jacobian": lambda f: lambda x: functional.jacobian(f, x),
    "vectorized": lambda f: lambda x: functional.hessian(lambda y: f(y).sum(), x, vectorize=True),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(net, name, mode):
    with mode():
        check(TRANSFORMS[name](net), 3)


@pytest.mark.parametrize("name", ["grad", "vmap", "jacfwd", "hessian"])
def test_the_caller_may_differentiate_a_transform(net, name):
    program, x = TRANSFORMS[name](net), torch.randn(3)
    results = [f(x)[0].square().sum() for f in (program, firesteel.compile(program, strict=True))]
    assert_close(*[grad(y, list(net.parameters())) for y in results])


def test_gradients_for_each_sample(net):
    def loss(weights, x):
        return func.functional_call(net, weights, (x,)).square().sum()

    weights = {name: p.detach() for name, p in net.named_parameters()}
    check(lambda x: func.vmap(func.grad(loss), in_dims=(None, 0))(weights, x), (5, 3))


def test_a_missing_tangent_is_zero_even_beside_infinity():
    check(lambda x: func.jvp(lambda y: (y * x.new_tensor([1, 2, torch.inf])).atan() / (x + y), (x,), (x,))[0], 3)
    check(lambda x: func.jvp(lambda y: (y / 0 * x, y + x), (x,), (x,))[1], 3)


def test_dual_tensors(net):
    def program(x):
        with torch.no_grad(), forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(net(forward_ad.make_dual(x, x.sin()))))

    check(program, 3)


def test_an_argument_gets_its_gradient(net):
    def saliency(x):
        x.requires_grad = True
        net(x).sum().backward(inputs=[x])
        return x.grad.abs()

    check(saliency, (4, 3))
    fast, x, y = firesteel.compile(saliency, strict=True), torch.ones(2, 3), torch.ones(2, 3)
    assert_close([fast(x) for _ in range(3)], [saliency(y) for _ in range(3)])


def test_a_new_leaf_keeps_its_flag_and_its_gradient():
    def program(x):
        y = torch.zeros(3, requires_grad=True)
        (loss := (y - x).square().sum()).backward()
        return y, y.grad, loss

    check(program, 3)
    y, gradient, _ = firesteel.compile(program, strict=True)(torch.ones(3))
    assert y.grad is gradient


def test_unused_inputs():
    def program(x):
        a, b = x.clone().requires_grad_(), x.clone().requires_grad_()
        return grad(a.sin().sum(), (a, b), allow_unused=True), grad(b.cos().sum(), (a, b), materialize_grads=True)

    check(program, 3)


def test_parameters_as_arguments():
    def step(weights, x):
        (x @ weights[0] * weights[1]).sum().backward()
        with torch.no_grad():
            for w in weights:
                w -= 0.1 * w.grad
                w.grad = None

    fast, x = firesteel.compile(step, strict=True), torch.randn(4, 3)
    for _ in range(2):
        ours = [torch.randn(3, 2, requires_grad=True), torch.randn(2, requires_grad=True)]
        theirs = copy.deepcopy(ours)
        fast(ours, x), step(theirs, x)
        assert_close(ours, theirs)
    assert fast.report().variants == 1


@pytest.mark.parametrize("held", [False, True])
def test_a_graph_from_before_the_call_is_left_to_pytorch(held):
    w = torch.ones(3, requires_grad=True)
    state = {}
    fast = firesteel.compile(lambda x: (state["h"] if held else x).square().sum().backward())
    state["h"] = w.exp()
    with pytest.warns(firesteel.FallbackWarning, match="computed before the call"):
        fast(torch.ones(3) if held else state["h"])
    assert_close(w.grad, 2 * (2 * w.detach()).exp())


def test_a_variant_for_leaves_does_not_take_a_tensor_with_a_history():
    fast, w = firesteel.compile(lambda x: x.square().sum().backward()), torch.ones(3, requires_grad=True)
    fast(torch.ones(3, requires_grad=True))
    with pytest.warns(firesteel.FallbackWarning):
        fast(w * 3)
    assert w.grad.tolist() == [18, 18, 18]


def test_a_mistake_raises_eagers_error(net):
    with pytest.raises(RuntimeError, match="only for scalar outputs"):
        firesteel.compile(lambda x: net(x).backward())(torch.ones(3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        firesteel.compile(lambda x: net(x).exp().add_(1).sum().backward())(torch.ones(3))


def test_a_tangent_follows_a_write():
    def filled(x):
        y = torch.zeros(2, 3)
        y[1] = x.sin()
        return y.t() * x[0]

    check(func.jacfwd(filled), 3)


@pytest.mark.parametrize("options", [{}, {"quantize": "int8"}])
@pytest.mark.parametrize("rebuild", [False, True])
def test_forces_can_be_saved_and_are_never_quantised(tmp_path, options, rebuild):
    model = Potential(nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 64), nn.Softplus())).eval()
    fast = firesteel.compile(model, strict=True, dynamic=True, **options)
    with pytest.warns(match="keeps its float weights") if options else nullcontext():
        assert_close(fast(x := torch.randn(4, 3)), model(x.detach()))
    fast.save(tmp_path / "forces")
    with patch("firesteel.api.loaded.stamp", return_value="elsewhere") if rebuild else nullcontext():
        loaded = firesteel.load(tmp_path / "forces")
    assert_close(loaded(other := torch.randn(9, 3)), model(other.detach()))
    with torch.no_grad():
        assert x.requires_grad and not other.requires_grad
        assert_close(loaded(x), model(x))


def test_a_saved_program_may_leave_a_gradient_in_its_argument(net, tmp_path):
    def forces(x):
        net(x.requires_grad_()).sum().backward(inputs=[x])

    (fast := firesteel.compile(forces, strict=True))(x := torch.randn(4, 3))
    fast.save(tmp_path / "forces")
    firesteel.load(tmp_path / "forces")(same := x.detach())
    assert_close(same.grad, x.grad)


def test_a_graph_that_saves_nothing_can_be_differentiated_again():
    w = torch.ones(3, requires_grad=True)

    def program():
        (total := (w + 1).sum()).backward()
        return total

    firesteel.compile(program, strict=True)().backward()
    assert w.grad.tolist() == [2, 2, 2]


def test_the_backend_differentiates_twice(net):
    torch.compiler.reset()
    found = []
    for program in (net, torch.compile(net, backend="firesteel")):
        net.zero_grad()
        energy = program(x := torch.linspace(-1, 1, 12).reshape(4, 3).requires_grad_()).sum()
        (energy + grad(energy, x, create_graph=True)[0].square().sum()).backward()
        found.append([x.grad, *(p.grad for p in net.parameters())])
    assert_close(*found)
    assert firesteel.backend_report().eager_gradients == 1


def test_the_backend_has_kernels_for_an_optimizer(net):
    torch.compiler.reset()
    for model, wrap in ((twin := copy.deepcopy(net), lambda f: f), (net, torch.compile(backend="firesteel"))):
        model(torch.ones(2, 3)).sum().backward()
        wrap(torch.optim.Adam(model.parameters()).step)()
    assert_close(net.state_dict(), twin.state_dict())
    assert firesteel.backend_report().variants and not firesteel.backend_report().fallbacks
