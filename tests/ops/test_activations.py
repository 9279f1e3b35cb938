import torch
import torch.nn.functional as F
from operands import assert_each_matches, each_dtype, edges, sample

aten = torch.ops.aten
ACTIVATIONS = [F.relu, F.relu6, F.leaky_relu, F.elu, F.selu, F.celu, F.silu, F.mish, F.softplus, F.logsigmoid]
ACTIVATIONS += [F.hardtanh, F.hardsigmoid, F.hardswish, F.hardshrink, F.softshrink, lambda x: F.threshold(x, 0.5, 9)]


@each_dtype([torch.float32, torch.float64, torch.bfloat16])
def test_activations_of_edge_values(dtype):
    assert_each_matches(ACTIVATIONS, torch.cat([edges(dtype), sample(52, dtype=dtype) * 30]))


@each_dtype([torch.float32, torch.float64])
def test_gates(dtype):
    functions = [
        lambda x, w: (F.gelu(x), F.gelu(x, approximate="tanh")),
        lambda x, w: (F.glu(x, 1), F.prelu(x, w)),
    ]
    x = sample(2, 6, 5, 3, dtype=dtype).to(memory_format=torch.channels_last) * 4
    assert_each_matches(functions, x, sample(6, dtype=dtype))


def test_gradients():
    functions = [
        aten.gelu_backward,
        aten.silu_backward,
        aten.mish_backward,
        aten.tanh_backward,
        aten.sigmoid_backward,
        aten.hardswish_backward,
        aten.hardsigmoid_backward,
        lambda g, x: aten.gelu_backward(g, x, approximate="tanh"),
        lambda g, x: aten.threshold_backward(g, x, 0),
        lambda g, x: aten.hardtanh_backward(g, x, 0, 6),
        lambda g, x: aten.leaky_relu_backward(g, x, 0.1, False),
        lambda g, x: (aten.elu_backward(g, 2, 3, 0.5, False, x), aten.elu_backward(g, 2, 3, 0.5, True, x)),
        lambda g, x: aten.softplus_backward(g, x, 2, 5),
        lambda g, x: aten.softshrink_backward(g, x, 0.5),
        lambda g, x: aten.logit_backward(g, x, 0.1),
        lambda g, x: aten.log_sigmoid_backward(g, x, aten.log_sigmoid_forward(x)[1]),
        lambda g, x: aten.glu_backward(g[:3], x, 0),
        lambda g, x: aten._prelu_kernel_backward(g, x, x[0]),
        lambda g, x: aten.native_dropout_backward(g, x > 0, 2.0),
    ]
    assert_each_matches(functions, sample(6, 19), sample(6, 19) * 3)
