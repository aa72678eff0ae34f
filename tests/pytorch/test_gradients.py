"""Derivatives of operations and layers match torch's on float weights, or raise an error."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from weights import make_random_weight

import quantlane as ql
import quantlane.torch as qt

M = 6
K = 32
E = 4
IDS = torch.tensor([[0, 3], [-1, 2], [3, 3]])
OFFSETS = [0, 1, 1, 1, 3]
EXACT = {"precision": "exact"}


def make_weight(*leading_dims):
    w, values = make_random_weight("Q8_0", (*leading_dims, M, K), "cpu")
    return w, torch.tensor(values).float()


def apply_dense_experts(x, values, bias):
    rows = x if x.ndim == 3 else x[:, None]
    return ((values[IDS] * rows[..., None, :]).sum(-1) + bias[IDS]) * (IDS >= 0)[..., None]


def call_with_bias(layer, x, bias, *extra_args):
    return torch.func.functional_call(layer, {"bias": bias}, (x, *extra_args))


def make_matmul_case(name):
    """Return a quantlane function of (x, bias), its float reference, and both input shapes."""
    w, values = make_weight()
    expert_weight, expert_values = make_weight(E)
    linear = qt.Linear(w, torch.zeros(M), **EXACT)
    experts_layer = qt.Experts(expert_weight, torch.zeros(E, M), **EXACT)
    unbiased_layer = qt.Experts(expert_weight, **EXACT)
    linear_reference = lambda x, b: F.linear(x, values, b), (3, K), (M,)
    expert_reference = lambda x, b: apply_dense_experts(x, expert_values, b), (3, K), (E, M)
    grouped_reference = (
        lambda x, b: (expert_values[[0, 3, 3]] @ x[..., None])[..., 0] * b,
        (3, K),
        (M,),
    )
    return {
        "linear": (lambda x, b: ql.linear(x, w, b, **EXACT), *linear_reference),
        "Linear": (lambda x, b: call_with_bias(linear, x, b), *linear_reference),
        "stacked": (
            lambda x, b: ql.linear(x, expert_weight, b, **EXACT),
            lambda x, b: x @ expert_values.repeat_interleave(2, 0).mT + b,
            (2 * E, 2, K),
            (M,),
        ),
        "expert": (
            lambda x, b: ql.expert_linear(x, expert_weight, IDS.tolist(), b, **EXACT),
            *expert_reference,
        ),
        "Experts": (
            lambda x, b: call_with_bias(experts_layer, x, b, IDS),
            expert_reference[0],
            (3, 2, K),
            (E, M),
        ),
        "grouped": (
            lambda x, b: ql.grouped_linear(x, expert_weight, OFFSETS, **EXACT) * b,
            *grouped_reference,
        ),
        "Grouped": (
            lambda x, b: unbiased_layer.grouped(x, torch.tensor(OFFSETS)) * b,
            *grouped_reference,
        ),
    }[name]


def run_double_backward(f, *inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    gradients = torch.autograd.grad(f(*inputs).square().sum(), inputs, create_graph=True)
    return *gradients, *torch.autograd.grad(
        sum(value.square().sum() for value in gradients), inputs
    )


def run_forward_ad(f, *inputs):
    with forward_ad.dual_level():
        dual_tensors = [forward_ad.make_dual(x, x.cos()) for x in inputs]
        return [
            forward_ad.unpack_dual(y).tangent
            for y in (f(*dual_tensors), f(inputs[0], dual_tensors[1]))
        ]


def make_loss(f):
    return lambda *inputs: f(*inputs).square().sum()


TRANSFORMS = {
    "double backward": run_double_backward,
    "forward AD": run_forward_ad,
    "jvp": lambda f, x, b: torch.func.jvp(f, (x, b), (x.cos(), b.sin())),
    "grad": lambda f, x, b: torch.func.grad(make_loss(f), (0, 1))(x, b),
    "jacrev": lambda f, x, b: torch.func.jacrev(f, (0, 1))(x, b),
    "hessian": lambda f, x, b: [
        torch.func.hessian(lambda value: make_loss(f)(x * value, b))(x.flatten()[:K])
    ],
    "vmap": lambda f, x, b: [torch.vmap(f, (-1, None))(torch.stack([x, x.cos()], -1), b)],
    "per-sample grad": lambda f, x, b: torch.vmap(torch.func.grad(make_loss(f), (0, 1)))(
        torch.stack([x, x.cos()]), torch.stack([b, b.sin()])
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    "name", ["linear", "Linear", "stacked", "expert", "Experts", "grouped", "Grouped"]
)
def test_matmul_derivatives_match_torch(name, transform, nmse):
    function, reference, *shapes = make_matmul_case(name)
    inputs = [torch.randn(shape) for shape in shapes]
    actual_results = TRANSFORMS[transform](function, *inputs)
    expected_results = TRANSFORMS[transform](reference, *inputs)
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert nmse(actual, expected) < 1e-10


def test_autograd_does_not_require_importing_quantlane_torch():
    script = """
import sys, numpy as np, quantlane as ql
w = ql.quantize(np.ones((32, 32), np.float32), "Q8_0")
assert "torch" not in sys.modules
import torch
x = torch.ones(32, requires_grad=True)
with torch.no_grad():
    ql.linear(x, w)  # fills the launch cache, which the next call must bypass
(x + ql.linear(x, w)).sum().backward()
assert torch.allclose(x.grad, torch.tensor(33.0), rtol=1e-4), x.grad
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_input_gradient_supports_weight_on_any_device(device, nmse):
    w, values = make_weight()
    x = torch.randn(3, K, dtype=torch.bfloat16, requires_grad=True)
    y = ql.linear(x, w.to(device), out_dtype=torch.float32)
    assert torch.equal(y, ql.linear(x.detach(), w.to(device), out_dtype=torch.float32))
    y.sum().backward()
    assert nmse(x.grad, values.sum(0).expand(3, K)) < 2**-16


@pytest.mark.parametrize("transform", [run_double_backward, run_forward_ad])
def test_convolution_and_solve_derivatives_match_torch(transform, nmse):
    options = {"stride": 2, "padding": 1}
    for function, reference, inputs in [
        (
            lambda x, w: ql.depthwise_conv2d(x, w, **options),
            lambda x, w: F.conv2d(x, w, groups=3, **options),
            (torch.randn(2, 3, 7, 7), torch.randn(3, 1, 3, 3)),
        ),
        (
            lambda a, b: ql.solve_triangular(a, b, lower=True),
            lambda a, b: torch.linalg.inv(a.tril()) @ b,
            (torch.randn(5, 5) + 5 * torch.eye(5), torch.randn(2, 5, 3)),
        ),
    ]:
        for actual, expected in zip(
            transform(function, *inputs), transform(reference, *inputs), strict=True
        ):
            assert nmse(actual, expected) < 1e-10
        assert torch.equal(
            function(inputs[0].clone().requires_grad_(), inputs[1]), function(*inputs)
        )


def test_non_differentiable_calls_reject_requires_grad():
    w, _ = make_weight()
    x = torch.ones(M, K, requires_grad=True)
    bias = torch.ones(M).requires_grad_()
    image = torch.ones(1, 1, 3, 3, requires_grad=True)
    for call_operation in [
        lambda: ql.linear(x, w, out=torch.empty(M, M)),
        lambda: ql.linear(np.ones(K, np.float32), w, bias),
        lambda: ql.dequantize(w, out=x),
        lambda: ql.embedding(torch.arange(M), w, out=x),
        lambda: ql.depthwise_conv2d(image.detach().numpy(), image),
        lambda: ql.asarray(x),
        lambda: ql.quantize(2 * x, "Q8_0"),
    ]:
        with torch.no_grad():
            call_operation()
        with pytest.raises(ValueError, match=r"requires grad.*detach"):
            call_operation()
    with forward_ad.dual_level(), pytest.raises(ValueError, match="requires grad"):
        ql.quantize(forward_ad.make_dual(x.detach(), x.detach()), "Q8_0")
    with pytest.raises(ValueError, match=r"torch\.func"):
        torch.func.grad(lambda x: ql.depthwise_conv2d(x, x).sum())(image)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_custom_operators_reject_forward_ad(backend):
    layer = qt.Linear(make_weight()[0])
    x = torch.ones(K)

    def call_operator(x):
        return torch.ops.quantlane.linear(x, layer.packed.words, "Q8_0", (M, K), None, "fast")

    def compute_jvp(x):
        return torch.func.jvp(layer if backend else call_operator, (x,), (x,))[1]

    with pytest.raises(RuntimeError, match="no forward-mode"):
        (torch.compile(compute_jvp, backend=backend, fullgraph=True) if backend else compute_jvp)(x)


@pytest.mark.filterwarnings("ignore")
def test_tracers_record_operators_or_raise(nmse):
    w, values = make_weight()
    x = torch.randn(K, requires_grad=True)
    layer = qt.Linear(w, **EXACT)

    def function(x):
        return ql.linear(x, w, **EXACT)

    programs = [make_fx(layer)(x), torch.compile(function, backend="aot_eager")]
    if hasattr(torch.jit, "trace"):  # torch 2.16 has no torch.jit.trace
        programs.append(torch.jit.trace(layer, x))
        with pytest.raises(RuntimeError, match="cannot record"):
            torch.jit.trace(function, x)
    for program in programs:
        y = program(2 * x)
        assert nmse(y, 2 * x @ values.T) < 1e-10
        assert nmse(torch.autograd.grad(y.sum(), x)[0], 2 * values.sum(0)) < 1e-10
    for record_graph in [
        lambda: make_fx(function)(x),
        lambda: torch.func.linearize(layer, x),
    ]:
        with pytest.raises(RuntimeError, match="cannot record"):
            record_graph()


def test_argmax_and_quantize_accept_parameters():
    parameter = torch.nn.Parameter(torch.eye(K))
    assert ql.argmax(parameter).tolist() == list(range(K))
    assert (ql.dequantize(ql.quantize(parameter, "F16")) == np.eye(K)).all()


def test_overwriting_saved_tensor_fails_backward():
    scale = torch.ones(M, K, requires_grad=True)
    values = torch.zeros(M, K)
    product = (scale * values).sum()
    ql.dequantize(make_weight()[0], out=values)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
