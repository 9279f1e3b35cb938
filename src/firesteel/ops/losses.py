"""Loss functions and their gradients."""

from collections.abc import Callable

from firesteel.ir import dtypes, scalar
from firesteel.ir.calls import Failure
from firesteel.ir.dtypes import F32, F64, I64, U8
from firesteel.ir.index import Index, Shape, indirect
from firesteel.ir.scalar import Operand, Scalar, apply, clamp, exp, log, maximum, where
from firesteel.ops.activations import log_sigmoid, sigmoid
from firesteel.ops.array import Array
from firesteel.ops.builder import check, compute, require, same_shape
from firesteel.ops.folding import fold_of
from firesteel.ops.pointwise import elementwise, require_alike
from firesteel.ops.promotion import wide
from firesteel.ops.reductions import mean, reader, total
from firesteel.ops.registry import rule
from firesteel.ops.strides import preserved, replaced, require_expands

NONE, MEAN, SUM = range(3)


def _reduced(losses: Array, reduction: int) -> Array:
    require(reduction in (NONE, MEAN, SUM), "unknown reduction")
    return losses if reduction == NONE else mean(losses) if reduction == MEAN else total(losses)


def _loss(function: Callable[..., Scalar], reduction: int, *operands: Array) -> Array:
    require_alike(*operands)
    return _reduced(elementwise(function, *operands), reduction)


def _shaped_like(x: Array, function: Callable[..., Scalar], *others: Array | None, keep_strides: bool = True) -> Array:
    """`function` of `x` and of operands that broadcast to it. One that is left out counts as 1."""
    dtype = require_alike(x, *others)
    for other in filter(None, others):
        require_expands(other.shape, x.shape)

    def body(*at: Index) -> Scalar:
        return function(*(wide(y.at(*at) if y else scalar.const(1, dtype)) for y in (x, *others)))

    return compute(x.shape, dtype, body, preserved(x) if keep_strides else None)


def _gradient(slope: Callable[..., Scalar], grad: Array, x: Array, target: Array, reduction: int) -> Array:
    count = x.numel if reduction == MEAN else 1
    return _shaped_like(x, lambda e, t, g: slope(e, t) * (g / count), target, grad, keep_strides=False)


@rule("mse_loss")
def mse_loss(x: Array, target: Array, reduction: int = MEAN) -> Array:
    return _loss(lambda e, t: (e - t) * (e - t), reduction, x, target)


@rule("mse_loss_backward")
def mse_loss_backward(grad: Array, x: Array, target: Array, reduction: int) -> Array:
    return _gradient(lambda e, t: (e - t) * 2, grad, x, target, reduction)


@rule("smooth_l1_loss")
def smooth_l1_loss(x: Array, target: Array, reduction: int = MEAN, beta: float = 1.0) -> Array:
    def loss(e: Scalar, t: Scalar) -> Scalar:
        gap = abs(e - t)
        return where(gap < beta, gap * gap * 0.5 / beta, gap - 0.5 * beta)

    require(beta >= 0, "beta is negative")
    return _loss(loss, reduction, x, target)


@rule("smooth_l1_loss_backward")
def smooth_l1_loss_backward(grad: Array, x: Array, target: Array, reduction: int, beta: float) -> Array:
    require(beta > 0, "beta must be positive")
    return _gradient(lambda e, t: clamp((e - t) / beta, -1, 1), grad, x, target, reduction)


@rule("huber_loss")
def huber_loss(x: Array, target: Array, reduction: int = MEAN, delta: float = 1.0) -> Array:
    def loss(e: Scalar, t: Scalar) -> Scalar:
        gap = abs(e - t)
        return where(gap < delta, gap * gap * 0.5, (gap - 0.5 * delta) * delta)

    require(delta > 0, "delta must be positive")
    return _loss(loss, reduction, x, target)


@rule("huber_loss_backward")
def huber_loss_backward(grad: Array, x: Array, target: Array, reduction: int, delta: float) -> Array:
    return _gradient(lambda e, t: clamp(e - t, -delta, delta), grad, x, target, reduction)


@rule("soft_margin_loss")
def soft_margin_loss(x: Array, target: Array, reduction: int = MEAN) -> Array:
    return _reduced(_shaped_like(x, lambda e, t: apply("log1p", exp(-e * t)), target), reduction)


@rule("soft_margin_loss_backward")
def soft_margin_loss_backward(grad: Array, x: Array, target: Array, reduction: int) -> Array:
    count = x.numel if reduction == MEAN else 1
    require(same_shape(x.shape, target.shape), "the target does not match")
    return _shaped_like(target, lambda t, e, g: -t * sigmoid(-e * t) * (g / count), x, grad)


def _check_probabilities(x: Array, name: str) -> None:
    read, failure = reader(x), Failure("RuntimeError", f"all elements of {name} should be between 0 and 1")
    check(x.shape, lambda *at: (read(*at) >= 0) & (read(*at) <= 1), failure)


@rule("binary_cross_entropy")
def binary_cross_entropy(x: Array, target: Array, weight: Array | None = None, reduction: int = MEAN) -> Array:
    def loss(p: Scalar, t: Scalar, w: Scalar) -> Scalar:
        return ((t - 1) * maximum(apply("log1p", -p), -100) - t * maximum(log(p), -100)) * w

    require(same_shape(x.shape, target.shape), "the target does not match")
    result = _reduced(_shaped_like(x, loss, target, weight), reduction)
    _check_probabilities(x, "input")
    _check_probabilities(target, "target")
    return result


@rule("binary_cross_entropy_backward")
def binary_cross_entropy_backward(
    grad: Array, x: Array, target: Array, weight: Array | None = None, reduction: int = MEAN
) -> Array:
    count = x.numel if reduction == MEAN else 1
    return _shaped_like(
        x, lambda p, t, g, w: g * (p - t) / maximum((1 - p) * p, 1e-12) * w / count, target, grad, weight
    )


@rule("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    x: Array, target: Array, weight: Array | None = None, pos_weight: Array | None = None, reduction: int = MEAN
) -> Array:
    def loss(t: Scalar, e: Scalar, w: Scalar, positive: Scalar) -> Scalar:
        return ((1 - t) * e - log_sigmoid(e) * ((positive - 1) * t + 1 if pos_weight else 1)) * w

    require(same_shape(x.shape, target.shape), "the target does not match")
    return _reduced(_shaped_like(target, loss, x, weight, pos_weight), reduction)


class _Labels:
    """The class that `target` names for each sample of `x`, checked against the number of classes."""

    def __init__(self, x: Array, target: Array, weight: Array | None, ignored: Index) -> None:
        self.axis, self.target, self.weight, self.ignored = min(1, x.rank - 1), target, weight, ignored
        require_alike(x, weight)
        require(x.rank in (1, 2, 4) and 0 not in x.shape, "the input is no batch of scores")
        require(target.dtype == I64 or (target.dtype == U8 and x.rank < 4), "the target must be int64")
        require(same_shape(target.shape, replaced(x.shape, self.axis)), "the target does not match")
        self.classes, self.dtype = x.shape[self.axis], dtypes.widened(x.dtype)
        require(weight is None or same_shape(weight.shape, (self.classes,)), "there must be one weight a class")

    def check(self) -> None:
        def valid(*at: Index) -> Scalar:
            return ~self.counts(*at) | ((self.label(*at) >= 0) & (self.label(*at) < self.classes))

        check(self.target.shape, valid, Failure("IndexError", "Target {0} is out of bounds."), self.label)

    def label(self, *at: Index) -> Scalar:
        return self.target.at(*at).to(I64)

    def counts(self, *at: Index) -> Scalar:
        return self.label(*at).ne(self.ignored)

    def place(self, *at: Index) -> Shape:
        """Where the score of the sample's own class lies."""
        return (*at[: self.axis], indirect(self.label(*at), self.classes), *at[self.axis :])

    def weight_of(self, *at: Index) -> Scalar:
        return wide(self.weight.at(self.place(*at)[self.axis])) if self.weight else scalar.const(1, self.dtype)


def _nll_loss(x: Array, target: Array, weight: Array | None, reduction: int, ignored: Index) -> tuple[Array, Array]:
    require(reduction in (NONE, MEAN, SUM), "unknown reduction")
    labels, fold = _Labels(x, target, weight, ignored), fold_of(target.shape, None, False)
    labels.check()

    def loss(*at: Index) -> Scalar:
        return where(labels.counts(*at), -wide(x.at(*labels.place(*at))) * labels.weight_of(*at), 0)

    if reduction == NONE and x.rank > 1:
        return compute(target.shape, x.dtype, loss), compute((), x.dtype, lambda: 0)
    mass = fold.reduce("add", labels.dtype, lambda *at: where(labels.counts(*at), labels.weight_of(*at), 0))
    summed = fold.reduce("add", labels.dtype, loss)
    result = compute((), x.dtype, lambda: summed.at() / mass.at() if reduction == MEAN else summed.at())
    return result, compute((), x.dtype, mass.at)


@rule("nll_loss_forward")
def nll_loss(x: Array, target: Array, weight: Array | None, reduction: int, ignored: Index) -> tuple[Array, Array]:
    require(x.rank <= 2, "the input has too many dimensions")
    return _nll_loss(x, target, weight, reduction, ignored)


@rule("nll_loss2d_forward")
def nll_loss2d(x: Array, target: Array, weight: Array | None, reduction: int, ignored: Index) -> tuple[Array, Array]:
    require(x.rank == 4, "the input must have four dimensions")
    return _nll_loss(x, target, weight, reduction, ignored)


@rule("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    grad: Array, x: Array, target: Array, weight: Array | None, reduction: int, ignored: Index, mass: Array
) -> Array:
    labels = _Labels(x, target, weight, ignored)
    require_alike(grad, x, mass)
    require(same_shape(grad.shape, target.shape if reduction == NONE else ()) and mass.rank == 0, "bad gradient")
    labels.check()

    def body(*at: Index) -> Scalar:
        sample = replaced(at, labels.axis)
        scale = wide(grad.at(*sample)) / wide(mass.at()) if reduction == MEAN else wide(grad.at(*sample))
        hit = labels.counts(*sample) & labels.label(*sample).eq(at[labels.axis])
        return where(hit, -scale * labels.weight_of(*sample), 0)

    return compute(x.shape, x.dtype, body)


def _hinges(
    x: Array, target: Array, p: int, margin: float, weight: Array | None, reduction: int, cost: Callable[..., Operand]
) -> Callable[..., Scalar]:
    """For each score of another class, the weighted `cost` of how far it reaches into the margin."""
    require(x.dtype in (F32, F64) and x.rank <= 2 and target.dtype == I64, "the input is no batch of scores")
    require(p in (1, 2) and isinstance(margin, (int, float)), "p must be 1 or 2, and the margin known")
    require(reduction in (NONE, MEAN, SUM), "unknown reduction")
    labels = _Labels(x, target, weight, -1)

    def hinge(*at: Index) -> Scalar:
        sample = at[:-1]
        gap = margin - x.at(*labels.place(*sample)) + x.at(*at)
        counts = (gap > 0) & labels.label(*sample).ne(at[-1])
        return where(counts, cost(gap) * labels.weight_of(*sample), 0)

    failure = Failure("RuntimeError", "target out of range")
    check(target.shape, lambda *at: (target.at(*at) >= 0) & (target.at(*at) < labels.classes), failure)
    return hinge


@rule("multi_margin_loss")
def multi_margin_loss(
    x: Array, target: Array, p: int = 1, margin: float = 1, weight: Array | None = None, reduction: int = MEAN
) -> Array:
    hinge = _hinges(x, target, p, margin, weight, reduction, lambda gap: gap if p == 1 else gap * gap)
    return _reduced(fold_of(x.shape, -1, False).reduce("add", x.dtype, hinge, lambda s: s / x.shape[-1]), reduction)


@rule("multi_margin_loss_backward")
def multi_margin_loss_backward(
    grad: Array, x: Array, target: Array, p: int, margin: float, weight: Array | None = None, reduction: int = MEAN
) -> Array:
    slope = _hinges(x, target, p, margin, weight, reduction, lambda gap: 1 if p == 1 else 2 * gap)
    require_alike(grad, x)
    require_expands(grad.shape, target.shape)
    pull = fold_of(x.shape, -1).reduce("add", x.dtype, slope)

    def body(*at: Index) -> Scalar:
        scale = grad.at(*at[:-1]) / (x.numel if reduction == MEAN else x.shape[-1])
        return where(target.at(*at[:-1]).eq(at[-1]), -pull.at(*at), slope(*at)) * scale

    return compute(x.shape, x.dtype, body)
