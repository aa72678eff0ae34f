"""`load_model` plans a placement for all weights that stays within `max_memory`."""

import gc
import math

import numpy as np
import pytest
from split_models import AllocationTracker, create_second_cpu
from tiny_adapters import get_tiny_adapter
from tiny_encoders import get_tiny_encoder
from tiny_models import TinyModel, compute_max_kl, get_tiny_model

import quantlane as ql
from quantlane.arrays import QuantizedTensor
from quantlane.devices import get_device
from quantlane.errors import DeviceError
from quantlane.loading.capacity import parse_memory_limits
from quantlane.loading.context_length import get_max_context_length
from quantlane.ops.offload.host_matmul import measure_streaming_threshold

LOAD_OPTIONS = {"context": 128, "chunk": 32, "max_batch": 3}
MB = 10**6


@pytest.fixture(autouse=True)
def stream_only_to_gpus(monkeypatch):
    """Disable streaming to the substitute CPU device, since repacking is a GPU-only kernel."""

    def measure_threshold(weight, *arguments):
        if not weight.staging.gpu.target.is_gpu:
            return math.inf
        return measure_streaming_threshold(weight, *arguments)

    monkeypatch.setattr("quantlane.loading.builder.measure_streaming_threshold", measure_threshold)


@pytest.fixture(scope="module")
def moe_model(tmp_path_factory):
    """A model with 23 MB of experts, 1.7 MB of other matrices and a 0.2 MB embedding table."""
    settings = {"num_hidden_layers": 6, "num_experts": 26}
    return TinyModel("qwen3moe", tmp_path_factory.mktemp("large"), **settings)


def run_workload(model, tiny_model):
    """Run steps of many shapes, with more sequences than `max_batch`."""
    ids = tiny_model.make_prompt(100)
    assert compute_max_kl(tiny_model.logits(ids), model.logits(ids)) < 1e-3
    prompts = [tiny_model.make_prompt(length) for length in (3, 17, 40, 77, 110)]
    completions = model.generate_batch(prompts, 6, repeat_penalty=1.1, logprobs=2)
    assert all(completion.token_ids for completion in completions)
    model.score(ids[:50], [ids[50:60], ids[70:99]])


@pytest.mark.parametrize("limit_bytes", [11 * MB, 20 * MB, 60 * MB])
def test_host_peak_memory_does_not_exceed_limit(limit_bytes, moe_model, monkeypatch):
    path = moe_model.to_gguf()
    tracker = AllocationTracker(monkeypatch, get_device("cpu"))
    model = ql.load_model(path, "cpu", max_memory={"cpu": limit_bytes}, **LOAD_OPTIONS)
    run_workload(model, moe_model)
    assert bool(model.placement["disk"]) == (limit_bytes < 40 * MB)
    # The remainder of the limit is reserved for Python and the compiler.
    assert 0.4 * limit_bytes < tracker.peak_bytes["cpu"] < 0.78 * limit_bytes


def test_gpu_peak_memory_does_not_exceed_limit(device, moe_model, monkeypatch):
    device = device if device.target.is_gpu else create_second_cpu()
    limit_bytes = 26 * MB
    path = moe_model.to_gguf()
    tracker = AllocationTracker(monkeypatch, device)
    model = ql.load_model(path, device, max_memory="26 MB", **LOAD_OPTIONS)
    run_workload(model, moe_model)
    assert model.placement[device.name] > 3 * MB and model.placement["cpu"] > 3 * MB
    assert 0.4 * limit_bytes < tracker.peak_bytes[device.name] < limit_bytes


def test_experts_are_offloaded_first_and_resident_bytes_grow_with_limit(moe_model):
    resident_bytes = []
    for limit_mb in 3, 5, 15, 30, 50:
        model = ql.load_model(
            moe_model.to_gguf(), create_second_cpu(), max_memory=limit_mb * MB, **LOAD_OPTIONS
        )
        resident_bytes.append(model.placement["other"])
        del model
    assert resident_bytes == sorted(set(resident_bytes))
    # All weights are resident except the experts and the embedding table.
    assert 1.4 * MB < resident_bytes[1] < 2 * MB


def test_placement_uses_measured_free_memory(moe_model, monkeypatch):
    monkeypatch.setattr("quantlane.loading.capacity.get_free_swap_bytes", lambda: 0)
    for device in create_second_cpu(), get_device("cpu"):
        monkeypatch.setattr(device, "free_memory", lambda: (384 << 20) + 12 * MB)
    model = ql.load_model(moe_model.to_gguf(), create_second_cpu(), **LOAD_OPTIONS)
    assert list(model.placement) == ["other", "disk"]
    assert (
        model.placement.total() == ql.load_model(moe_model.to_gguf(), "cpu", 64).placement.total()
    )
    run_workload(model, moe_model)


def test_layers_are_split_in_proportion_to_memory_limits(moe_model):
    limits = {"other": "25MB", "cpu": "50MB"}
    model = ql.load_model(
        moe_model.to_gguf(), [create_second_cpu(), "cpu"], max_memory=limits, **LOAD_OPTIONS
    )
    assert 1.6 < model.placement["cpu"] / model.placement["other"] < 2.1


def test_memory_for_cache_tokens_is_reserved(moe_model):
    options = LOAD_OPTIONS | {"max_memory": "12MB", "cache_tokens": 1024}
    model = ql.load_model(moe_model.to_gguf(), "cpu", **options)
    model.generate_batch([moe_model.make_prompt(n) for n in range(100, 108)], 2)
    assert model.stats.pages_cached >= 12


def test_adapters_and_draft_model_count_toward_limit(monkeypatch):
    tiny_model = get_tiny_model("llama")
    adapter = get_tiny_adapter("llama", "all")
    path = tiny_model.to_gguf()
    ids = tiny_model.make_prompt(60)
    limit_bytes = 5 * MB
    options = LOAD_OPTIONS | {
        "draft": path,
        "adapters": {"all": adapter.directory},
        "precision": "exact",
    }
    expected = list(ql.load_model(path, "cpu", **options).generate_ids(ids, 20, adapter="all"))
    tracker = AllocationTracker(monkeypatch, create_second_cpu())
    model = ql.load_model(path, create_second_cpu(), max_memory=limit_bytes, **options)
    assert model.placement["cpu"] and list(model.generate_ids(ids, 20, adapter="all")) == expected
    assert tracker.peak_bytes["other"] < limit_bytes


def test_embedding_peak_memory_does_not_exceed_limit(monkeypatch):
    tiny_encoder = get_tiny_encoder("bert")
    texts = ["some words " * n for n in range(1, 5)] * 30
    limit_bytes = 3 * MB
    path = tiny_encoder.to_gguf()
    tracker = AllocationTracker(monkeypatch, create_second_cpu())
    model = ql.load_model(path, create_second_cpu(), 64, chunk=64, max_memory=limit_bytes)
    assert np.allclose(model.embed(texts), tiny_encoder.embed(texts), atol=2e-3)
    assert model.placement["cpu"] and tracker.peak_bytes["other"] < limit_bytes


def test_garbage_collected_model_frees_all_device_memory(moe_model, monkeypatch):
    path = moe_model.to_gguf()
    tracker = AllocationTracker(monkeypatch, create_second_cpu())
    ql.load_model(path, create_second_cpu(), max_memory="15MB", **LOAD_OPTIONS).logits([1, 2, 3])
    gc.collect()
    create_second_cpu().pool.clear()
    assert tracker.current_bytes["other"] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_memory": "3MB"}, r"cpu: it needs 2\d\.\d MB for weights .* offloading to disk"),
        ({"max_memory": "9MB", "context": 9000}, r"MB for a context of 9000 .* a smaller context"),
    ],
)
def test_insufficient_memory_raises_before_loading_weights(
    options, message, moe_model, monkeypatch
):
    path = moe_model.to_gguf()
    monkeypatch.setattr(QuantizedTensor, "load_bytes", None)
    with pytest.raises(
        DeviceError, match=message + ".*Try a larger max_memory" * ("file" in message)
    ):
        ql.load_model(path, "cpu", **LOAD_OPTIONS | options)


def test_max_context_length_is_nonzero_with_offloaded_weights(moe_model):
    with ql.open_gguf(moe_model.to_gguf()) as file:
        assert get_max_context_length(file, "cpu", "F16", max_memory="20MB") == 1024


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [("8GiB", 8 << 30), ("1.5 GB", 15e8), ("512mib", 1 << 29), ("2G", 2e9), ("99", 99), (7, 7)],
)
def test_memory_limit_is_parsed_to_bytes(size, nbytes):
    cpu = get_device("cpu")
    assert (
        parse_memory_limits(size, [cpu])
        == parse_memory_limits({"cpu": size}, [create_second_cpu()])
        == {cpu: nbytes}
    )


@pytest.mark.parametrize(
    "invalid_size", ["", "much", "8 GiBs", "0GB", -1, True, [8], {"cuda:7": "1GB"}]
)
def test_invalid_max_memory_is_rejected(invalid_size):
    with pytest.raises((ValueError, TypeError), match="max_memory"):
        ql.load_model("nonexistent.gguf", "cpu", max_memory=invalid_size)
