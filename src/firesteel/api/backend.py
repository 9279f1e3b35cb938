"""The `torch.compile` entry point. Dynamo's graphs go through the same tracer as any other program."""

import functools
import re
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from firesteel.capture.origin import recorded_stack
from firesteel.capture.result import Untraceable
from firesteel.driver.dispatch import Dispatcher
from firesteel.driver.host import obstacle_in_host
from firesteel.driver.options import Options, resolve_options
from firesteel.driver.pipeline import TracedVariant, trace_variant
from firesteel.driver.report import Ledger, Report
from firesteel.driver.specialization import Invocation
from firesteel.driver.tracing import inline
from firesteel.pytorch import torch_private
from firesteel.pytorch.double_backward import TwiceDifferentiable
from firesteel.tune.source import tuned_schedules

_MODES = (None, "default", "reduce-overhead")
_INPUT_TYPES = (torch.Tensor, int, float, torch.SymInt, torch.SymFloat, torch.SymBool, type(None))
_OPERATOR_HOMES = ("torch", "_operator", "builtins", "math")
_NOT_QUANTIZED = "A graph that records gradients keeps its float weights. To quantise them, call under torch.no_grad()."
_ledger = Ledger("torch.compile has handed over no graph, or none has been called")


def backend(
    graph_module: GraphModule,
    example_inputs: Sequence[Any],
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="firesteel")` calls for each graph. Code is built at the first call."""
    if mode not in _MODES:
        raise ValueError(f"firesteel has no mode {mode!r}. Leave it out, and pass options={{...}} instead.")
    if options and "dynamic" in options:
        raise ValueError("Dynamo chooses the symbolic sizes. Pass dynamic= to torch.compile itself, not in options.")
    resolved = resolve_options(options or {})
    if options and resolved.calibration:
        # Dynamo passes the same options for each graph, and compares them with `==`, which tensors would not survive.
        if getattr(options["calibration"], "find_program", None) is not torch_private.running_compiled:
            options["calibration"] = resolved.calibration.of(torch_private.running_compiled)
        resolved = replace(resolved, calibration=options["calibration"])
    if obstacle_in_host():  # the graph runs as it is, so autograd sees its operators
        return _Graph(graph_module, resolved, ())
    if _needs_autograd(graph_module) or _has_wrappers(graph_module):
        return _through_autograd(graph_module, example_inputs, resolved)
    weights = [at for at, node in enumerate(_inputs_of(graph_module)) if torch_private.is_module_state(node)]
    return _leaving_grad_mode(graph_module, _Graph(graph_module, resolved, weights))


def backend_report() -> Report:
    """What the backend has compiled in this process since the last `torch.compiler.reset()`."""
    return _ledger.report()


backend.reset = _ledger.clear  # type: ignore[attr-defined]  # torch.compiler.reset() calls it


class _Graph(Dispatcher):
    """The variants of one FX graph. Dynamo's guards have already checked PyTorch's modes."""

    def __init__(self, module: GraphModule, options: Options, weights: Collection[int]) -> None:
        super().__init__(module, options, _ledger)
        self._weights = frozenset(weights)
        self._names = [_name_of(node) for node in _inputs_of(module)]
        self._obstacle = _obstacle_in(module)
        examples = enumerate(map(_example_of, _inputs_of(module)))
        self._symbolic = {(leaf, axis) for leaf, example in examples for axis in _symbolic_axes(example)}

    def _callable(self) -> Callable[..., Any]:
        return self._program.forward  # type: ignore[attr-defined]

    def _name(self) -> str:
        return "A graph of torch.compile"

    def _trace(self, call: Invocation) -> TracedVariant:
        if self._obstacle:
            raise Untraceable(self._obstacle)
        return trace_variant(
            functools.partial(_interpret, self._program), call.args, {}, self._options, self._ledger,
            symbolic=lambda leaf, axis, _: (leaf, axis) in self._symbolic, weights=self._weights, trusted=True,
            changing=self._specializer.changing, schedules=tuned_schedules, argument_names=self._names,
        )  # fmt: skip


class _Interpreter(Interpreter):
    """Tells the tracer which line of the user's program each node came from."""

    def run_node(self, n: Node) -> Any:
        token = recorded_stack.set(n.stack_trace)
        try:
            if not _may_call_a_module(n):
                return super().run_node(n)
            function: Any = self.fetch_attr(str(n.target)) if n.op == "call_module" else n.target
            return inline(function, *self.fetch_args_kwargs_from_env(n))
        finally:
            recorded_stack.reset(token)


def _interpret(module: Any, *args: Any) -> Any:
    interpreter = _Interpreter(module)
    interpreter.extra_traceback = False  # errors keep their own text and type
    return interpreter.run(*args)


def _inputs_of(module: GraphModule) -> list[Node]:
    return list(module.graph.find_nodes(op="placeholder"))


def _name_of(placeholder: Node) -> str:
    """Dynamo spells `self.head.weight` as `l_self_modules_head_parameters_weight_`."""
    return re.sub("_(modules|parameters|buffers)_", ".", placeholder.name).removeprefix("l_").removesuffix("_")


def _example_of(node: Node) -> Any:
    """The fake value that Dynamo or AOTAutograd gave the node."""
    return node.meta.get("example_value", node.meta.get("val"))


def _symbolic_axes(example: Any) -> list[int | None]:
    """The axes of a tensor that are symbolic, or None for a symbolic int."""
    from torch.fx.experimental.symbolic_shapes import is_concrete_int

    sizes: Any = enumerate(example.shape) if isinstance(example, torch.Tensor) else [(None, example)]
    return [axis for axis, size in sizes if isinstance(size, torch.SymInt) and not is_concrete_int(size)]


def _obstacle_in(module: GraphModule) -> str | None:
    """Why the graph must run in PyTorch, if there is a reason that tracing would not notice."""
    for node in module.graph.nodes:
        if node.op == "placeholder" and not isinstance(_example_of(node), _INPUT_TYPES):
            return f"its input {node.name} is neither a tensor nor a number"
        if node.op == "call_function" and torch_private.changes_settings(node.target):
            return f"it changes PyTorch's settings with {node.target.__name__}"
    return None


def _may_call_a_module(node: Node) -> bool:
    """Dynamo inlines modules, but does not look inside a function that `allow_in_graph` has marked."""
    if node.op != "call_function":
        return node.op == "call_module"
    return (getattr(node.target, "__module__", None) or "torch").partition(".")[0] not in _OPERATOR_HOMES


def _leaving_grad_mode(module: GraphModule, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """A graph may end in another grad mode than it began in, which native code would not bring about."""
    modes = torch_private.grad_modes_set_by(module.graph.nodes)
    if not modes or modes[-1] == torch.is_grad_enabled():
        return compiled

    def run(*args: Any) -> Any:
        result = compiled(*args)
        torch.set_grad_enabled(modes[-1])
        return result

    return run


def _needs_autograd(module: GraphModule) -> bool:
    """Whether gradients may be recorded, or the graph holds transforms that AOTAutograd turns into operators."""
    nodes = module.graph.nodes
    if any(torch_private.is_transform(node.target) for node in nodes):
        return True
    recording = torch.is_grad_enabled() or any(torch_private.grad_modes_set_by(module.graph.nodes))
    return recording and any(getattr(_example_of(node), "requires_grad", False) for node in nodes)


def _has_wrappers(module: GraphModule) -> bool:
    """AOTAutograd replaces such tensors by their inner ones, which it fetches again at each call."""
    return any(torch_private.is_wrapper(type(_example_of(node))) for node in module.graph.nodes)


def _conjugate_inside(module: GraphModule) -> set[int]:
    """A backward graph may be given lazy conjugates, which no variant takes. Make it take their originals instead."""
    inputs = _inputs_of(module)
    found = {at for at, x in enumerate(map(_example_of, inputs)) if isinstance(x, torch.Tensor) and x.is_conj()}
    for at in found:
        with module.graph.inserting_after(inputs[-1]):
            conjugate = module.graph.call_function(torch.conj, (inputs[at],))
        inputs[at].replace_all_uses_with(conjugate)
        conjugate.args = (inputs[at],)
    if found:
        module.recompile()
    return found


def _through_autograd(module: GraphModule, example_inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    """Training marks no weights: they change at every step, so nothing is gained by preparing them."""
    is_pure: list[bool] = []  # of the forward graph, which is handed over at once

    def compile_graph(graph: GraphModule, weights: Collection[int] | None = None) -> Callable[..., Any]:
        if weights is not None:
            return _Graph(graph, options, weights)
        if options.quantize:
            _ledger.add_note(_NOT_QUANTIZED)
            warnings.warn(_NOT_QUANTIZED, stacklevel=2)
        if not is_pure:
            is_pure.append(torch_private.is_aot_graph_pure(graph))
        conjugated = _conjugate_inside(graph)
        compiled = _Graph(graph, replace(options, quantize=None, calibration=None), ())
        if not conjugated:
            return compiled
        return lambda *args: compiled(*[x.conj() if at in conjugated else x for at, x in enumerate(args)])

    compiled = torch_private.through_aot_autograd(module, example_inputs, compile_graph)
    if any(is_pure) and _may_be_differentiated_twice(module):
        return TwiceDifferentiable(module.forward, compiled, lambda: _ledger.counts.update(["eager_gradients"]))
    return compiled


def _may_be_differentiated_twice(module: GraphModule) -> bool:
    """Forces and gradient penalties are derivatives by an input that is no weight. Other graphs are spared the cost."""
    if not torch.is_grad_enabled() or any(map(torch.is_autocast_enabled, ("cpu", "cuda"))) or _has_wrappers(module):
        return False
    inputs = [_example_of(node) for node in _inputs_of(module) if not torch_private.is_module_state(node)]
    return any(getattr(x, "requires_grad", False) for x in inputs)
