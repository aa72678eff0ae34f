"""Attention against its NumPy reference, and that reference against torch and transformers."""

from dataclasses import replace
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from layers.random_layers import (
    CASES,
    EPS,
    EXHAUSTIVE_CASES,
    AttentionCase,
    RandomAttentionLayer,
    compute_row_nmse,
)

from quantlane.arrays import asarray, copy_array
from quantlane.devices import get_device
from quantlane.ops.attention import KVCache, PageLayout, Variant


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=name) for name, case in CASES.items()]
    + [
        pytest.param(c, id=name, marks=pytest.mark.exhaustive)
        for name, c in EXHAUSTIVE_CASES.items()
    ],
)
def test_mixed_prefill_and_decode_match_reference(device, case):
    RandomAttentionLayer(case, device).check_in_steps(
        1, 3, 63, 64, 65, 215, 216, 256, 257, 332, 333
    )


@pytest.mark.parametrize("name", ["smollm2", "odd-window"])
def test_batched_sequences_match_reference(device, name):
    RandomAttentionLayer(CASES[name], device, sequence_count=3).check_batches()


@pytest.mark.parametrize("name", ["smollm2", "odd-window"])
def test_short_multi_token_queries_match_reference(device, name):
    layer = RandomAttentionLayer(CASES[name], device, sequence_count=3)
    layer.run_batch((0, 0, 254), (1, 0, 3))
    layer.check_output((0, 254, 259), (1, 3, 4), (2, 0, 7))


def test_shared_kv_layer_reads_existing_cache(device):
    layer = RandomAttentionLayer(CASES["normed-values"], device, sequence_count=2)
    for chunks in [(0, 0, 130), (1, 0, 3)], [(0, 130, 131), (1, 3, 4)]:
        layer.run_batch(*chunks)
        actual = layer.launch(*layer.make_inputs(*chunks), k=None, v=None)
        layer.check_output(*chunks, actual=np.asarray(actual))


@pytest.mark.parametrize("has_gate", [False, True])
def test_scratch_cache_attention_matches_reference(device, has_gate, monkeypatch):
    def make_nan_array(shape, dtype, device):
        return asarray(np.full(shape, np.nan, dtype), device)

    monkeypatch.setattr("quantlane.ops.attention.empty", make_nan_array)
    layer = RandomAttentionLayer(
        AttentionCase(4, 2, 24, 0, has_gate=has_gate, context_length=100), device, sequence_count=2
    )
    # The reference rounds keys and values to f16, but the scratch-cache kernel does not.
    layer.projections[:] = layer.projections.astype(np.float16)
    chunks = (0, 0, 70), (1, 0, 3)
    x, batch, page_table = layer.make_inputs(*chunks)
    cache = KVCache(layer.cache_pages, page_table, layer.layout, is_scratch=True)
    layer.check_output(*chunks, actual=np.asarray(layer.launch(x, batch, page_table, cache=cache)))


def test_decode_with_skewed_lengths_matches_reference(device):
    layer = RandomAttentionLayer(
        replace(CASES["smollm2"], context_length=900), device, sequence_count=40
    )
    layer.run_batch(
        (0, 0, 899), *((sequence_index, 0, sequence_index) for sequence_index in range(1, 40))
    )
    layer.check_output(
        (0, 899, 900),
        *((sequence_index, sequence_index, sequence_index + 1) for sequence_index in range(1, 40)),
    )


@pytest.mark.parametrize("window_size", [40, 1000])
def test_bidirectional_attention_matches_reference(device, window_size):
    case = replace(CASES["smollm2"], variant=Variant(window_size, causal=False))
    RandomAttentionLayer(case, device, sequence_count=3).check_output(
        (0, 0, 150), (1, 0, 2), (2, 0, 65)
    )


@pytest.mark.parametrize("format", ["Q8_0", "Q4_0"])
def test_quantized_cache_preserves_representable_values(device, format):
    case = AttentionCase(
        6, 2, 96, 0, has_gate=True, variant=Variant(150), value_size=64, format=format
    )
    layer = RandomAttentionLayer(case, device, sequence_count=3)
    layer.generate_exactly_quantizable_kv()
    layer.check_batches()


@pytest.mark.parametrize("format", ["Q8_0", "Q4_0"])
def test_quantized_cache_has_lower_error_than_ggml(format):
    layer = RandomAttentionLayer(AttentionCase(4, 2, 64, 0, format=format), "cpu")
    _, k, v, _ = layer.split_projections(layer.projections[0])
    actual = layer.run_batch((0, 0, 333))
    expected = layer.compute_expected(0, 0, 333)
    for array in k, v:
        ggml_type = gguf.GGMLQuantizationType[format]
        array[:] = gguf.dequantize(gguf.quantize(array.copy(), ggml_type), ggml_type)
    ggml_error = compute_row_nmse(layer.compute_expected(0, 0, 333), expected).mean()
    assert compute_row_nmse(actual, expected).mean() < 0.95 * ggml_error


@pytest.mark.smoke
def test_rollback_ignores_stale_cache_entries(device):
    layer = RandomAttentionLayer(CASES["smollm2"], device)
    original_projections = layer.projections.copy()
    layer.projections[0, 70:] = np.nan
    layer.run_batch((0, 0, 200))
    layer.projections = original_projections
    layer.check_output((0, 70, 71))
    layer.check_output((0, 71, 110))


@pytest.mark.parametrize("token_count", [1, 5, 40])
def test_graph_replays_at_any_position(device, token_count):
    layer = RandomAttentionLayer(replace(CASES["smollm2"], context_length=4500), device)
    x, batch, page_table = layer.make_inputs((0, 0, token_count))
    with device.record() as graph:
        out = layer.launch(x, batch, page_table)
    # Fill the cache cheaply, with a sliding window of one token.
    layer.launch(*layer.make_inputs((0, 0, 4500)), variant=Variant(1))
    for start in (0, 127, 128, 1400, 4500 - token_count):
        chunk = 0, start, start + token_count
        new_x, new_batch, _ = layer.make_inputs(chunk)
        for source, destination in zip((new_x, *new_batch[:3]), (x, *batch[:3])):
            copy_array(source, destination)
        graph.replay()
        layer.check_output(chunk, actual=np.asarray(out))


def test_large_scores_do_not_overflow(device):
    layer = RandomAttentionLayer(CASES["smollm2"], device)
    q, k, _, _ = layer.split_projections(layer.projections[0])
    q[:] = 1e6 * np.abs(q)  # the queries also overflow f16
    k[:] = 0
    k[5] = 100
    layer.options["rope"].cos_sin_cache[:] = [[1], [0]]
    layer.device_options["rope"] = layer.upload(layer.options["rope"])
    layer.check_in_steps(200, 201)


def test_unaligned_inputs_match_reference(device):
    layer = RandomAttentionLayer(CASES["smollm2"], device)
    for chunk in (0, 0, 40), (0, 40, 41):
        x, *other_inputs = layer.make_inputs(chunk)
        padded_input = layer.upload(np.pad(x, [(0, 0), (0, 0), (1, 0)], constant_values=np.nan))
        layer.check_output(
            chunk, actual=np.asarray(layer.launch(padded_input[..., 1:], *other_inputs))
        )


def test_output_is_bitwise_identical_across_thread_counts(monkeypatch):
    device = get_device("cpu")
    results = []
    for thread_count in (1, 3):
        monkeypatch.setattr(device.thread_pool, "thread_count", thread_count)
        layer = RandomAttentionLayer(CASES["smollm2"], device)
        results.append(
            np.concatenate([layer.run_batch((0, 0, 300)), layer.run_batch((0, 300, 301))])
        )
    np.testing.assert_array_equal(*results)


def test_invalid_arguments_raise(device):
    layer = RandomAttentionLayer(CASES["smollm2"], device)
    x, batch, page_table = layer.make_inputs((0, 0, 4))
    for overrides, error_type, message in [
        ({"q": x[:, :8]}, ValueError, "multiple of kv_head_count"),
        ({"k": x[:3, :3]}, ValueError, "k must have the shape"),
        ({"v": x[:, :3, ::-1]}, ValueError, "v must be contiguous"),
        ({"gate": asarray(np.zeros((4, 9, 64), np.float16), device=device)}, TypeError, "float32"),
        ({"variant": Variant(0)}, ValueError, "window"),
        ({"variant": Variant(sinks=x[0, 0])}, ValueError, "sinks"),
    ]:
        with pytest.raises(error_type, match=message):
            layer.launch(x, batch, page_table, **overrides)
    for format, head_size, message in (
        ("F16", 12, "of 8"),
        ("Q8_0", 80, "of 32"),
        ("Q4_K", 256, "Q4_0"),
    ):
        with pytest.raises(ValueError, match=message):
            PageLayout.from_format(format, head_size, head_size)


def get_torch_heads(layer):
    torch = pytest.importorskip("torch")
    projections = layer.split_projections(layer.projections[0])
    return [None if x is None else torch.tensor(x).transpose(0, 1)[None] for x in projections]


def test_reference_matches_transformers_qwen():
    torch = pytest.importorskip("torch")
    qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    layer = RandomAttentionLayer(CASES["qwen35"], "cpu")
    q, k, v, gate = get_torch_heads(layer)
    weights = layer.options["norms"].weights
    q, k = (torch.rms_norm(x, [256], torch.tensor(w), EPS) for x, w in zip((q, k), weights))
    cos_sin_cache = torch.tensor(layer.options["rope"].cos_sin_cache)
    cos, sin = cos_sin_cache.repeat(1, 1, 2).transpose(0, 1)[:, None]
    q, k = qwen.apply_rotary_pos_emb(q, k, cos, sin)
    out = torch.nn.functional.scaled_dot_product_attention(
        q, k.half().float(), v.half().float(), is_causal=True, scale=layer.scale, enable_gqa=True
    )
    expected = (out * gate.sigmoid())[0].transpose(0, 1).flatten(1)
    np.testing.assert_allclose(
        layer.compute_expected(0, 0, 333), expected, atol=2e-3
    )  # one f16 ULP


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("gemma2", {"variant": Variant(causal=False, softcap=3.0)}),
        ("gpt_oss", {"variant": Variant(causal=False), "has_sinks": True}),
    ],
)
def test_reference_softcap_and_sinks_match_transformers(family, overrides):
    torch = pytest.importorskip("torch")
    modeling = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    layer = RandomAttentionLayer(AttentionCase(4, 2, 48, 0, **overrides), "cpu")
    q, k, v, _ = get_torch_heads(layer)
    variant = layer.options["variant"]
    sinks = None if variant.sinks is None else torch.tensor(variant.sinks)
    module = SimpleNamespace(num_key_value_groups=2, training=False, sinks=sinks)
    out, _ = modeling.eager_attention_forward(
        module,
        q,
        k.half().float(),
        v.half().float(),
        None,
        scaling=layer.scale,
        softcap=variant.softcap,
    )
    np.testing.assert_allclose(layer.compute_expected(0, 0, 333), out[0].flatten(1), atol=1e-5)
