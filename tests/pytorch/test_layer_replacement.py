"""`accelerate` and `quantize_model`."""

import copy

import gguf
import pytest
import torch
from torch import nn
from weights import NMSE_BOUNDS

import quantlane.torch as qt

Q8_0 = gguf.GGMLQuantizationType.Q8_0


def write_gguf(model, path):
    writer = gguf.GGUFWriter(path, "flux")
    tensor_types = [gguf.GGMLQuantizationType[name] for name in ("Q8_0", "Q4_0", "BF16")]
    for tensor_index, (name, values) in enumerate(model.state_dict().items()):
        if values.ndim == 2:
            tensor_type = tensor_types[tensor_index // 2 % 3]
            writer.add_tensor(
                name, gguf.quantize(values.numpy(), tensor_type), raw_dtype=tensor_type
            )
        else:
            writer.add_tensor(name, values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_accelerate_preserves_diffusers_output(torch_device, tmp_path, nmse):
    diffusers = pytest.importorskip("diffusers")
    flux = diffusers.FluxTransformer2DModel
    original_model = flux(
        in_channels=32,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(8, 12, 12),
    )
    original_model.save_config(tmp_path)
    write_gguf(original_model, tmp_path / "flux.gguf")
    model = flux.from_single_file(
        str(tmp_path / "flux.gguf"),
        config=str(tmp_path),
        quantization_config=diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32),
    ).to(torch_device)
    inputs = {
        "hidden_states": torch.randn(1, 80, 32),
        "encoder_hidden_states": torch.randn(1, 80, 32),
        "pooled_projections": torch.randn(1, 32),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.randn(80, 3),
        "txt_ids": torch.randn(80, 3),
    }

    def compute_output(torch_device):
        return model(**{name: x.to(torch_device) for name, x in inputs.items()}).sample

    expected = compute_output(torch_device)
    assert qt.accelerate(model, precision="exact") is model
    assert {type(module) for module in model.modules() if isinstance(module, nn.Linear)} == {
        qt.Linear
    }
    assert (
        nmse(compute_output(torch_device), expected) < 1e-6
    )  # diffusers rounds the weights to float16
    model.to("cpu")
    assert nmse(compute_output("cpu"), expected) < 1e-6


def test_quantize_model_replaces_eligible_layers(torch_device, nmse):
    shared_layer = nn.Linear(64, 64)
    model = nn.Sequential(
        shared_layer, nn.ReLU(), shared_layer, nn.Linear(64, 40), nn.Linear(40, 32)
    )
    model.append(nn.Linear(32, 8)).to(torch_device)
    reference_model = copy.deepcopy(model)
    for layer in reference_model[0], reference_model[3]:
        blocks = gguf.quantize(layer.weight.detach().cpu().numpy(), Q8_0)
        layer.weight.data = torch.tensor(gguf.dequantize(blocks, Q8_0), device=torch_device)
    with pytest.warns(UserWarning, match="1 layers are not quantized.*: 4"):
        assert qt.quantize_model(model, "Q8_0", precision="exact", skip=["5*"]) is model
    assert [isinstance(layer, qt.Linear) for layer in model] == [1, 0, 1, 1, 0, 0]
    assert model[0] is model[2]
    assert model[0].bias is shared_layer.bias
    x = torch.randn(80, 64, device=torch_device)
    assert nmse(model(x), reference_model(x)) < NMSE_BOUNDS["exact"]


def test_quantize_model_supports_transformer_encoder_layer(nmse):
    """The layer's fused fast path would read `weight` without calling the packed modules."""
    layer = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True).eval()
    x = torch.randn(2, 40, 64)
    with torch.no_grad():
        expected = layer(x)
        assert 0 < nmse(qt.quantize_model(layer)(x), expected) < 1e-4


def test_invalid_arguments_raise():
    model = nn.Sequential(nn.Linear(256, 8))
    with pytest.raises(ValueError, match="no GGUF layers"):
        qt.accelerate(model)
    with pytest.raises(TypeError, match="a pipeline's transformer"):
        qt.accelerate(object())
    with pytest.raises(ValueError, match="not supported"):
        qt.quantize_model(model, "Q4_K_M")
    assert type(model[0]) is nn.Linear
    assert isinstance(qt.quantize_model(model[0]), qt.Linear)
