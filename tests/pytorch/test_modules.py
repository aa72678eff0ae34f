"""Packed layers and operators, compared with torch on weights decoded by the gguf package."""

import copy
import io
import pickle
import weakref
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from weights import NMSE_BOUNDS, get_format_params, make_random_bytes, make_random_weight

import quantlane as ql
import quantlane.torch as qt
from quantlane.formats import definition
from quantlane.ops.matmul import backward
from quantlane.torch import library

M = 75
K = 256
E = 5
IDS = [[0, 4, 4], [2, -1, 0], [-1, -1, -1], [4, 0, 2]]
BF16_NMSE_BOUND = 1e-4 + 2**-16  # the matmul's NMSE bound plus rounding to an 8-bit significand


def make_layer(layer_class, torch_device, format="Q4_K", **options):
    """Return a layer and its dequantized weight in float64."""
    shape = (E, M, K) if layer_class is qt.Experts else (M, K)
    weight, values = make_random_weight(format, shape, torch_device)
    bias = () if layer_class is qt.Embedding else (torch.randn(shape[:-1]),)
    return layer_class(weight, *bias, **options), torch.tensor(values, device=torch_device).double()


def make_inputs(layer_class, torch_device):
    x = torch.randn(4, K, device=torch_device)
    ids = torch.tensor(IDS, device=torch_device)
    return {qt.Linear: (x,), qt.Experts: (x, ids), qt.Embedding: (ids + 1,)}[layer_class]


def apply_dense_experts(x, values, ids, bias):
    rows = (x if x.ndim == 3 else x[:, None]).double()
    return ((values[ids] * rows[..., None, :]).sum(-1) + bias[ids]) * (ids >= 0)[..., None]


@pytest.fixture
def assert_close_with_gradients(nmse):
    def assert_close(actual, expected, leaves, max_nmse):
        assert nmse(actual, expected) < max_nmse
        grad = torch.randn_like(actual)
        actual_grads = torch.autograd.grad(actual, leaves, grad)
        for actual_grad, expected_grad in zip(
            actual_grads, torch.autograd.grad(expected, leaves, grad.double())
        ):
            assert actual_grad.dtype == expected_grad.dtype
            assert nmse(actual_grad, expected_grad) < max_nmse

    return assert_close


@pytest.fixture(autouse=True)
def _use_small_backward_slices(monkeypatch):
    monkeypatch.setattr(backward, "SLICE_ELEMENTS", dict.fromkeys(["cpu", "cuda"], 32 * K))


@pytest.mark.parametrize("format", get_format_params("Q4_K", "F16"))
@pytest.mark.parametrize("precision", ["fast", "exact"])
@pytest.mark.parametrize("leading_dims", [(), (2, 40)])
def test_linear_matches_dense_reference(
    torch_device, format, precision, leading_dims, assert_close_with_gradients
):
    layer, values = make_layer(qt.Linear, torch_device, format, precision=precision)
    x = torch.randn(*leading_dims, K, device=torch_device, requires_grad=True)
    expected = F.linear(x.double(), values, layer.bias.double())
    assert_close_with_gradients(layer(x), expected, [x, layer.bias], NMSE_BOUNDS[precision])


@pytest.mark.parametrize("leading_dims", [(4,), (4, 1), (4, 3)])
def test_experts_match_dense_reference(torch_device, leading_dims, assert_close_with_gradients):
    layer, values = make_layer(qt.Experts, torch_device, precision="exact")
    x = torch.randn(*leading_dims, K, device=torch_device, requires_grad=True)
    ids = torch.tensor(IDS, device=torch_device)
    expected = apply_dense_experts(x, values, ids, layer.bias)
    assert_close_with_gradients(layer(x, ids), expected, [x, layer.bias], NMSE_BOUNDS["exact"])


def test_grouped_experts_match_dense_reference(torch_device, assert_close_with_gradients):
    layer, values = make_layer(qt.Experts, torch_device, precision="exact")
    x = torch.randn(7, K, device=torch_device, requires_grad=True)
    ids = torch.tensor([0, 0, 2, 2, 2, 3, 3], device=torch_device)
    actual = layer.grouped(x, torch.tensor([0, 2, 2, 5, 7, 7], device=torch_device))
    expected = apply_dense_experts(x, values, ids[:, None], layer.bias)[:, 0]
    assert_close_with_gradients(actual, expected, [x, layer.bias], NMSE_BOUNDS["exact"])


def test_second_derivatives_match_dense_reference(torch_device, nmse):
    layer, values = make_layer(qt.Linear, torch_device, precision="exact")
    x = torch.randn(2, 40, K, device=torch_device, requires_grad=True)

    def compute_second_derivative(y):
        (gradient,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)[0]

    expected = F.linear(x.double(), values, layer.bias.double())
    assert nmse(compute_second_derivative(layer(x)), compute_second_derivative(expected)) < 1e-9


def test_backward_saves_no_activations(torch_device):
    layer, _ = make_layer(qt.Linear, torch_device)
    saved_nbytes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved_nbytes.append(tensor.nbytes), id
    ):
        layer(torch.randn(2, 40, K, device=torch_device, requires_grad=True))
    assert saved_nbytes == [layer.packed.words.nbytes, layer.bias.nbytes]


def test_embedding_matches_dense_reference(torch_device, nmse):
    layer, values = make_layer(qt.Embedding, torch_device)
    ids = torch.tensor([[0, M - 1], [7, 7]], device=torch_device)
    assert nmse(layer(ids), values[ids]) < 1e-13
    assert nmse(layer.dequantize(), values) < 1e-13
    assert layer.half()(ids).dtype == torch.float16


def test_cached_launches_use_current_arguments(torch_device, nmse):
    """Calls with the same layout share a launch cache entry across layers and addresses."""
    first_layer, values = make_layer(qt.Linear, torch_device)
    data = make_random_bytes("Q4_K", (M, K), seed=1)
    second_layer = qt.Linear(
        ql.QuantizedTensor.from_bytes(data, "Q4_K", (M, K), torch_device), torch.randn(M)
    )
    second_layer.requires_grad_(False)  # enables the fast path that bypasses the dispatcher
    wide_input = torch.randn(4, 2 * K, device=torch_device)
    cases = [
        (layer, weight, x)
        for x in (
            wide_input[:, :K],
            wide_input[:, K:],
            wide_input[:, 1 : K + 1],
            wide_input[:, ::2],
            wide_input[:, :K] + 1,
        )
        for layer, weight in [
            (first_layer, values),
            (second_layer, second_layer.dequantize().double()),
        ]
    ]
    for result, (layer, weight, x) in zip([layer(x) for layer, _, x in cases], cases):
        assert nmse(result, F.linear(x.double(), weight, layer.bias.double())) < NMSE_BOUNDS["fast"]


def test_cached_launch_bypasses_dispatcher(torch_device, monkeypatch):
    layer = make_layer(qt.Linear, torch_device)[0].requires_grad_(False)
    x = torch.randn(4, K, device=torch_device)
    first_output = layer(x)
    monkeypatch.setattr(library, "linear", None)
    layer.register_forward_hook(lambda layer, inputs, result: -result)
    assert torch.equal(layer(x), -first_output)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
def test_cached_launch_uses_dispatcher_under_modes_and_tracers(torch_device):
    layer = make_layer(qt.Linear, torch_device)[0].requires_grad_(False)
    x = torch.randn(4, K, device=torch_device)
    first_output = layer(x)
    dispatched_calls = []

    class Subclass(torch.Tensor):
        pass

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            dispatched_calls.append(function)
            return function(*args, **kwargs or {})

    class Operators(TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    for mode in Functions(), Operators():
        dispatched_calls.clear()
        with mode:
            layer(x)
        assert library.linear in dispatched_calls
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(x)
    assert "quantlane::linear" in [event.name for event in profile.events()]
    assert "quantlane.linear" in make_fx(layer)(x).code
    if hasattr(torch.jit, "trace"):  # torch 2.16 has no torch.jit.trace
        assert "quantlane::linear" in str(torch.jit.trace(lambda x: layer(x), x).graph)
    assert type(layer(x.as_subclass(Subclass))) is Subclass
    assert torch.equal(torch.vmap(layer)(x[None])[0], first_output)
    assert layer(x.clone().requires_grad_()).requires_grad
    assert layer.requires_grad_()(x).requires_grad


def test_launch_cache_retains_no_tensors(torch_device):
    layer = qt.Linear(make_random_weight("Q4_K", (M + 1, K), torch_device)[0])
    x = torch.randn(4, K, device=torch_device)
    tensor_refs = [weakref.ref(reference) for reference in (x, layer(x), layer.packed.words)]
    del x, layer
    assert [reference() for reference in tensor_refs] == [None] * 3


def test_empty_batch_has_zero_gradients(torch_device):
    layer, _ = make_layer(qt.Linear, torch_device)
    x = torch.empty(0, K, device=torch_device, requires_grad=True)
    layer(x).sum().backward()
    assert x.grad.shape == (0, K)
    assert not layer.bias.grad.any()


@pytest.mark.parametrize(
    "name",
    ["linear", "expert_linear", "grouped_linear", "embedding", "dequantize", "input_gradient"],
)
def test_operators_pass_opcheck(torch_device, name):
    layer, _ = make_layer(qt.Experts if name.endswith("_linear") else qt.Linear, torch_device)
    weight = layer.packed.words, "Q4_K", list(layer.packed.shape)
    x, ids = make_inputs(qt.Experts, torch_device)
    x.requires_grad_()
    offsets = torch.tensor([0, 1, 1, 3, 4, 4], device=torch_device)
    arguments = {
        "linear": (x, *weight, layer.bias, "fast"),
        "expert_linear": (x, *weight, ids, layer.bias, "fast"),
        "grouped_linear": (x, *weight, offsets, "fast"),
        "embedding": (ids + 1, *weight, torch.float32),
        "dequantize": (*weight, torch.float32),
        "input_gradient": (x[:, :M].detach().requires_grad_(), *weight, None, "fast"),
    }[name]
    report = torch.library.opcheck(getattr(torch.ops.quantlane, name).default, arguments)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_layers_compile_without_graph_breaks(torch_device, backend, nmse):
    embedding = make_layer(qt.Embedding, torch_device)[0]
    linear = make_layer(qt.Linear, torch_device)[0]
    experts = make_layer(qt.Experts, torch_device)[0]

    def run_model(x, ids):
        x = x.to(linear.weight.dtype) + embedding(ids[:, 0] + 1)
        return linear(x).tanh() + experts(x, ids).sum(1)

    compiled_model = torch.compile(run_model, fullgraph=True, backend=backend)
    for token_count in 4, 3:  # the second size triggers recompilation with a dynamic shape
        x, ids = (tensor[:token_count].clone() for tensor in make_inputs(qt.Experts, torch_device))
        leaves = [x.requires_grad_(), linear.bias, experts.bias]
        results = [run(x, ids) for run in (compiled_model, run_model)]
        assert nmse(*results) < 1e-10
        for pair in zip(*(torch.autograd.grad(result.sum(), leaves) for result in results)):
            assert nmse(*pair) < 1e-10


def test_output_dtype_follows_autocast_and_input(torch_device, assert_close_with_gradients):
    layer, values = make_layer(qt.Linear, torch_device)
    x = torch.randn(4, K, device=torch_device, requires_grad=True)
    expected = F.linear(x.double(), values, layer.bias.double())
    with torch.autocast(torch_device, torch.bfloat16):
        result = layer(x)
    assert result.dtype == torch.bfloat16
    assert_close_with_gradients(result, expected, [x, layer.bias], BF16_NMSE_BOUND)

    words = layer.packed.words
    layer.to(torch.bfloat16)
    assert layer.weight.dtype == layer.bias.dtype == layer(x.bfloat16()).dtype == torch.bfloat16
    assert layer.packed.words is words


def _save_and_load(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def _reload_via_meta_device(layer):
    empty_layer = copy.deepcopy(layer).to("meta").to_empty(device=layer.weight.device)
    empty_layer.load_state_dict(layer.state_dict())
    return empty_layer


@pytest.mark.parametrize("layer_class", [qt.Linear, qt.Experts, qt.Embedding])
def test_copied_and_moved_layers_produce_identical_output(torch_device, layer_class):
    layer, _ = make_layer(layer_class, torch_device)
    arguments = make_inputs(layer_class, torch_device)
    cpu_layer = copy.deepcopy(layer).cpu()
    assert cpu_layer.weight.device.type == "cpu"
    copies = (
        pickle.loads(pickle.dumps(layer)),
        _save_and_load(layer),
        _reload_via_meta_device(layer),
        cpu_layer.to(torch_device),
    )
    for layer_copy in copies:
        assert layer_copy.packed.words.data_ptr() != layer.packed.words.data_ptr()
        assert torch.equal(layer_copy(*arguments), layer(*arguments))


@pytest.mark.parametrize("layer_class", [qt.Linear, qt.Experts, qt.Embedding])
def test_pickle_references_stable_class_paths(layer_class):
    """Renaming one of these classes or factories would break existing pickles."""
    references = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            references.add(f"{module}.{name}")
            return super().find_class(module, name)

    layer, _ = make_layer(layer_class, "cpu")
    RecordingUnpickler(io.BytesIO(pickle.dumps(layer))).load()
    assert {path for path in references if path.startswith("quantlane.")} == {
        f"quantlane.torch.modules.{layer_class.__name__}",
        "quantlane.torch.stand_ins.Placeholder",
        "quantlane.torch.storage.Storage",
    }
    assert next(layer.parameters()).__reduce_ex__(2)[0].__name__ == "of"
    assert layer.packed.__reduce__()[0].__name__ == "from_bytes"


def test_weight_tying_is_preserved(torch_device):
    embedding, _ = make_layer(qt.Embedding, "cpu")
    tied_model = copy.deepcopy(torch.nn.Sequential(embedding, qt.Linear(embedding.packed))).to(
        torch_device
    )
    assert tied_model[0].packed is tied_model[1].packed
    assert tied_model(torch.tensor([1], device=torch_device)).shape == (1, M)


@pytest.mark.parametrize("layer_class", [qt.Linear, qt.Experts, qt.Embedding])
def test_safetensors_round_trip_preserves_weight_format(layer_class):
    def make_model(format):
        return torch.nn.Sequential(make_layer(layer_class, "cpu", format)[0])

    state = safetensors.torch.load(safetensors.torch.save(make_model("Q4_0").state_dict()))
    make_model("Q4_0").load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"0\.weight must be IQ4_NL blocks .* not Q4_0"):
        make_model("IQ4_NL").load_state_dict(state, strict=False)


def test_state_dict_without_weight_format_loads():
    layer, _ = make_layer(qt.Linear, "cpu", "Q4_0")
    state = layer.state_dict()
    del state["weight_format"]
    state._metadata[""]["format"] = "Q4_0"
    for released_state in state, dict(state):
        empty_layer = copy.deepcopy(layer).to("meta").to_empty(device="cpu")
        empty_layer.load_state_dict(released_state)
        assert torch.equal(empty_layer.dequantize(), layer.dequantize())
    with pytest.raises(RuntimeError, match="not Q4_0"):
        make_layer(qt.Linear, "cpu", "IQ4_NL")[0].load_state_dict(state)


def test_state_dict_stores_gguf_bytes(torch_device):
    state = make_layer(qt.Linear, torch_device)[0].state_dict()
    assert list(state) == ["weight", "weight_format", "bias"]
    assert torch.equal(state["weight"], torch.tensor(make_random_bytes("Q4_K", (M, K))))

    q4_0_layer, _ = make_layer(qt.Linear, torch_device, "Q4_0")
    with pytest.raises(RuntimeError, match=r"must be Q4_0 blocks .* not Q4_K"):
        q4_0_layer.load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"not values as torch\.float32"):
        q4_0_layer.load_state_dict(torch.nn.Linear(K, M).state_dict())
    assert q4_0_layer.load_state_dict({}, strict=False).missing_keys == ["bias", "weight"]


def test_writes_to_packed_weight_raise():
    layer, _ = make_layer(qt.Linear, "cpu")
    zeros = torch.zeros(M, K)
    for write in [
        lambda: setattr(layer.weight, "data", zeros),
        lambda: setattr(layer, "weight", torch.nn.Parameter(zeros)),
        lambda: setattr(next(layer.parameters()), "data", zeros),
        lambda: setattr(layer.weight, "requires_grad", True),
        lambda: layer.weight.requires_grad_(),
        lambda: layer.weight.data.__setitem__(0, 1.0),
        lambda: layer.weight.detach().copy_(zeros),
        lambda: torch.nn.init.zeros_(layer.weight),
        lambda: layer.reset_parameters(),
        lambda: torch.func.functional_call(layer, {"weight": zeros}, zeros),
    ]:
        with pytest.raises(qt.PackedWeightError, match="packed"):
            write()
    with pytest.raises(TypeError, match="no values"):
        ql.quantize(layer.weight, "Q8_0")


def test_packed_weight_is_counted_as_frozen_parameter(torch_device):
    layer, _ = make_layer(qt.Linear, torch_device)
    for layer_variant in (
        layer,
        copy.deepcopy(layer).half(),
        _save_and_load(layer),
        _reload_via_meta_device(layer),
    ):
        weight, bias = layer_variant.requires_grad_().parameters()
        assert (weight.numel(), weight.nbytes) == (M * K, M * 144)
        assert (weight.requires_grad, bias.requires_grad) == (False, True)
        assert (weight.dtype, weight.device) == (bias.dtype, bias.device)


def test_format_redefinition_does_not_affect_existing_layer():
    def make_scaled_layer(scale):
        @ql.block_format(32, largest=255, qs=32)
        def BYTES(b):
            yield ql.Run(b.qs, scale)

        return qt.Linear(ql.QuantizedTensor.from_bytes(b"\1" * 32, "BYTES", (1, 32)))

    with mock.patch.dict(definition.FORMATS):
        layers = [make_scaled_layer(1.0), make_scaled_layer(2.0)]
        assert [round(layer(torch.ones(32)).item()) for layer in 2 * layers] == [32, 64] * 2


def test_repr_shows_shape_and_format():
    assert repr(make_layer(qt.Linear, "cpu")[0]) == (
        "Linear(in_features=256, out_features=75, bias=True, format=Q4_K, precision=fast)"
    )
    assert repr(make_layer(qt.Embedding, "cpu")[0]) == "Embedding(75, 256, format=Q4_K)"
    assert "num_experts=5" in repr(make_layer(qt.Experts, "cpu")[0])


def test_invalid_arguments_raise():
    linear, _ = make_layer(qt.Linear, "cpu")
    embedding, _ = make_layer(qt.Embedding, "cpu")
    experts, _ = make_layer(qt.Experts, "cpu")
    x, ids = make_inputs(qt.Experts, "cpu")
    # Fill the launch cache first: cache hits must validate their arguments too.
    linear.requires_grad_(False)(x)
    embedding(ids + 1)
    experts(x, ids)
    for error, message, call in [
        (TypeError, "QuantizedTensor", lambda: qt.Linear(torch.ones(2, 2))),
        (ValueError, "2 axes", lambda: qt.Linear(experts.packed)),
        (ValueError, "bias must be", lambda: qt.Linear(linear.packed, torch.ones(3))),
        (TypeError, "bias must be", lambda: qt.Linear(linear.packed, True)),
        (ValueError, "precision", lambda: qt.Linear(linear.packed, precision="high")),
        (ValueError, "same size", lambda: linear(x[:, 1:])),
        (TypeError, "float64", lambda: linear(x.double())),
        (ValueError, "not -1", lambda: embedding(ids)),
        (ValueError, "not 5", lambda: experts(x, ids + 1)),
        (qt.PackedWeightError, "packed", lambda: linear.weight.data.add_(1)),
        (qt.PackedWeightError, "packed", lambda: x @ linear.weight.T),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no CUDA device")
def test_kernels_use_current_stream_and_support_cuda_graphs(nmse):
    layer, values = make_layer(qt.Linear, "cuda")
    x = torch.zeros(4, K, device="cuda")
    layer.requires_grad_(False)(x)
    with pytest.raises(ValueError, match="is on cpu"):
        layer(x.cpu())
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a kernel on another stream would read x before normal_
        result = layer(x.normal_())
    torch.cuda.synchronize()
    assert nmse(result, x.double() @ values.T + layer.bias) < NMSE_BOUNDS["fast"]

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = layer(x)
    x.normal_()
    graph.replay()
    assert nmse(result, x.double() @ values.T + layer.bias) < NMSE_BOUNDS["fast"]
