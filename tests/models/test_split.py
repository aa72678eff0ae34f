"""A model that is split across devices produces the same logits as on one device."""

import numpy as np
import pytest
from split_models import SMALL_LOAD_OPTIONS, create_second_cpu, load_split_model, match_all
from tiny_adapters import get_tiny_adapter
from tiny_encoders import get_tiny_encoder
from tiny_models import FAMILIES, compute_max_kl, get_tiny_model
from weights import BLOCK_FORMATS, make_random_bytes

import quantlane as ql
from quantlane.arrays import empty
from quantlane.arrays.streaming import StagingBuffers, StreamedTensor
from quantlane.devices import get_device
from quantlane.devices.graph_cache import GraphCache
from quantlane.errors import DeviceError


def is_layer_weight(matrix):
    return matrix.name.startswith("blk.")


def is_expert_or_embedding(matrix):
    return matrix.is_expert_weight or not matrix.is_matmul_weight


def assert_matches_transformers(model, tiny_model):
    """Compare prefill logits and batched greedy decoding with transformers."""
    ids = tiny_model.make_prompt(90)
    assert compute_max_kl(tiny_model.logits(ids), model.logits(ids)) < 1e-3
    prompts = [tiny_model.make_prompt(length) for length in (30, 5)]
    for prompt, completion in zip(prompts, model.generate_batch(prompts, 4)):
        logits = tiny_model.logits(prompt + completion.token_ids)[len(prompt) - 1 : -1]
        assert (logits.max(1) - logits[np.arange(len(logits)), completion.token_ids] < 0.05).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_family_split_across_two_devices_and_disk_matches_transformers(family):
    """Layer 0 is offloaded to the host, and experts and embedding tables to disk."""
    tiny_model = get_tiny_model(family)

    def is_cpu_offloaded(matrix):
        return matrix.name.startswith("blk.0.") or not is_layer_weight(matrix)

    model = load_split_model(
        tiny_model.to_gguf(),
        create_second_cpu(),
        "cpu",
        split_layer=1,
        cpu_offloaded=is_cpu_offloaded,
        disk_offloaded=is_expert_or_embedding,
    )
    assert model.placement["cpu"]
    assert_matches_transformers(model, tiny_model)


@pytest.mark.parametrize("split_layer", range(3))
def test_logits_are_independent_of_split_layer(split_layer):
    tiny_model = get_tiny_model("qwen35moe")
    unsplit_model = ql.load_model(tiny_model.to_gguf(), "cpu", **SMALL_LOAD_OPTIONS)
    ids = tiny_model.make_prompt(90)
    split_model = load_split_model(
        tiny_model.to_gguf(), "cpu", create_second_cpu(), split_layer=split_layer
    )
    assert np.array_equal(split_model.logits(ids), unsplit_model.logits(ids))
    assert split_model.placement.total() == unsplit_model.placement["cpu"]


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name == "qwen35moe" else pytest.mark.exhaustive)
        for name in FAMILIES
    ],
)
def test_fully_cpu_offloaded_model_matches_transformers(family, device):
    if not device.target.is_gpu:
        pytest.skip("CPU offloading requires a GPU")
    tiny_model = get_tiny_model(family)
    model = load_split_model(
        tiny_model.to_gguf(), device, cpu_offloaded=match_all, streamed=is_layer_weight
    )
    assert model.placement["cpu"] > 5 * model.placement[device.name]
    assert_matches_transformers(model, tiny_model)


def test_model_splits_across_two_gpu_backends(device):
    vulkan_devices = [
        name for name in ql.list_devices() if name.startswith("vulkan") and name != device
    ]
    if not device.target.is_gpu or not vulkan_devices:
        pytest.skip("requires a Vulkan device and a second GPU device")
    tiny_model = get_tiny_model("llama")
    model = ql.load_model(
        tiny_model.to_gguf(),
        f"{device},{vulkan_devices[0]}",
        max_memory="1GB",
        **SMALL_LOAD_OPTIONS,
    )
    assert set(model.placement) == {device.name, vulkan_devices[0]}
    assert_matches_transformers(model, tiny_model)


@pytest.mark.parametrize(
    "format",
    [
        pytest.param(name, marks=() if name in ("Q6_K", "MXFP4", "F16") else pytest.mark.exhaustive)
        for name in (*BLOCK_FORMATS, "F16", "BF16", "F32")
    ],
)
def test_streamed_matrix_is_staged_on_gpu_unchanged(format, device):
    if not device.target.is_gpu:
        pytest.skip("CPU offloading requires a GPU")
    shape = (3, 37, 512)
    host = get_device("cpu")
    data = make_random_bytes(format, shape)
    tensor = StreamedTensor(StagingBuffers(device, host, [(format, shape)]), format, shape)
    tensor.load_bytes([data.reshape(3, 37, -1)])
    replay, staged_tensor = GraphCache([device, host], {}).get_or_record(None, tensor.stage_on_gpu)
    replay()
    assert staged_tensor.device is device and np.array_equal(staged_tensor.to_bytes(), data.ravel())


@pytest.mark.parametrize("family", ["llama3-rope", "deepseek_v3"])
def test_split_model_applies_lora_adapter(family):
    adapter = get_tiny_adapter(family, "all")
    ids = get_tiny_model(family).make_prompt(70)
    model = load_split_model(
        get_tiny_model(family).to_gguf(),
        create_second_cpu(),
        "cpu",
        split_layer=1,
        cpu_offloaded=match_all,
        adapters={"all": adapter.directory},
        precision="exact",
    )
    assert compute_max_kl(adapter.logits(ids), model.logits(ids, adapter="all")) < 2e-3


@pytest.mark.parametrize("name", ["bert", "gemma-embedding"])
def test_split_encoders_match_sentence_transformers(name):
    tiny_encoder = get_tiny_encoder(name)
    texts = ["one text", "and another, which is longer"]
    model = load_split_model(
        tiny_encoder.to_gguf(), create_second_cpu(), "cpu", split_layer=1, cpu_offloaded=match_all
    )
    assert np.allclose(model.embed(texts), tiny_encoder.embed(texts), atol=2e-3)


def test_graph_cache_does_not_exceed_scratch_limit():
    device = create_second_cpu()
    graph_cache = GraphCache([device], {device: 3 << 10})

    def make_allocating_step(*sizes):
        return lambda: [empty((size,), np.uint8, device) for size in sizes] and None

    graph_cache.get_or_record("large", make_allocating_step(2048, 1024))
    # The small graph reuses the memory blocks of the large graph.
    graph_cache.get_or_record("small", make_allocating_step(256, 512))
    assert graph_cache.get_or_record("large", None) and graph_cache.scratch_bytes == {
        device: 3 << 10
    }
    graph_cache.get_or_record("many", make_allocating_step(*[256] * 5))  # evicts the other graphs
    assert graph_cache.scratch_bytes == {device: 5 * 256}


def test_duplicate_or_unknown_device_is_rejected():
    with pytest.raises(ValueError, match="without duplicates"):
        ql.load_model(get_tiny_model("llama").to_gguf(), "cpu, cpu")
    with pytest.raises(DeviceError, match="no device 'tpu'"):
        ql.load_model(get_tiny_model("llama").to_gguf(), "cpu,tpu")
