"""Generated output does not depend on earlier or concurrent requests."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from edited_models import EditedModel
from tiny_models import CHAT_TEMPLATE, get_tiny_model

from quantlane import ContextFullError, DeviceError, QuantlaneError, load_model
from quantlane.devices import Device
from quantlane.engine.sampling import Sampler
from quantlane.text import ChatTemplate

PROMPT_A, PROMPT_B = np.random.default_rng(1).integers(5, 400, size=(2, 50)).tolist()


def load_tiny_model(family="llama", device="cpu", context=256, chunk=16, **options):
    return load_model(
        get_tiny_model(family).to_gguf(), device, context, "exact", chunk=chunk, **options
    )


def generate_uncached(model, prompt, max_tokens, **options):
    model.reset()
    return list(model.generate_ids(prompt, max_tokens, **options))


@pytest.fixture(params=["llama", "qwen35"])
def family(request):
    return request.param


@pytest.mark.many_kernels
def test_shared_prefixes_are_reused(family, device):
    model = load_tiny_model(family, device)
    reference_model = load_tiny_model(family, device)
    output = list(model.generate_ids(PROMPT_A, 6))
    cached_length = len(PROMPT_A + output) - 1  # the last output token is not in the KV cache
    is_recurrent = family == "qwen35"
    for prompt, reused_count in [
        (PROMPT_A, len(PROMPT_A)),
        (PROMPT_A + output + PROMPT_B[:5], cached_length),
        (PROMPT_A + output + PROMPT_B[:9], len(PROMPT_A + output) + 5),
        (PROMPT_A[:30] + PROMPT_B[:5], 0 if is_recurrent else 30),
        (PROMPT_A[:30], 0 if is_recurrent else 29),
        (PROMPT_B, 0),
    ]:
        generation = model.generate_ids(prompt, 6)
        assert list(generation) == generate_uncached(reference_model, prompt, 6)
        assert generation.usage.computed_prompt_tokens == len(prompt) - reused_count


@pytest.mark.parametrize(
    "assistant_prefix", ["", "<think>\\n"], ids=["no-prefix", "prefix-omitted-from-history"]
)
def test_second_chat_turn_matches_uncached_run(family, assistant_prefix):
    model = load_tiny_model(family)
    source = CHAT_TEMPLATE.replace("assistant\\n", f"assistant\\n{assistant_prefix}")
    model.template = ChatTemplate(model.tokenizer, source)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    history_length = len(model.template.encode(messages, add_generation_prompt=False))
    output = "".join(model.chat(messages, 8))
    messages += {"role": "assistant", "content": output}, {"role": "user", "content": "And then?"}
    second_turn = model.chat(messages, 8)
    text = "".join(second_turn)
    usage = second_turn.usage
    assert usage.computed_prompt_tokens <= usage.prompt_tokens - history_length
    model.reset()
    assert text and text == "".join(model.chat(messages, 8))


@pytest.mark.many_kernels
def test_sampled_tokens_match_reference_sampler(family, device):
    model = load_tiny_model(family, device)
    settings = {"temperature": 1.5, "top_k": 20, "seed": 3}
    output = list(model.generate_ids(PROMPT_A, 12, **settings))
    assert output == list(model.generate_ids(PROMPT_A, 12, **settings))
    assert output != generate_uncached(model, PROMPT_A, 12)
    sampler = Sampler(**settings)
    logits = model.logits(PROMPT_A + output)[len(PROMPT_A) - 1 : -1]
    assert output == [sampler.sample(row) for row in logits]


def test_generation_ends_at_stop_string_or_eos_token():
    model = load_tiny_model("qwen3")
    ids = model.tokenizer.encode_prompt("The quick")
    tokens = generate_uncached(model, ids, 20)
    text = "".join(model.generate("The quick", 20))
    assert text == model.tokenizer.decode(tokens)
    assert "".join(model.generate("The quick", 20, stop=text[6:9])) == text[: text.index(text[6:9])]
    ids_before_stop = tokens[: tokens.index(tokens[5])]
    assert list(model.generate_ids(ids, 20, stop_ids=[tokens[5]])) == ids_before_stop
    model.tokenizer.end_ids |= {tokens[5]}
    assert "".join(model.generate("The quick", 20)) == model.tokenizer.decode(ids_before_stop)


def test_decode_step_launches_no_kernel_from_python(monkeypatch):
    generation = load_tiny_model().generate_ids(PROMPT_A, 9)
    initial_output = [next(generation), next(generation)]
    monkeypatch.setattr(Device, "launch", None)
    assert len(initial_output + list(generation)) == 9


def test_progress_is_reported_per_prefill_chunk():
    calls = []
    list(load_tiny_model().generate_ids(PROMPT_A, 1, progress=lambda *counts: calls.append(counts)))
    assert calls == [(0, 50), (16, 50), (32, 50), (48, 50), (50, 50)]


@pytest.mark.many_kernels
def test_full_context_raises_context_full_error(family, device):
    model = load_tiny_model(family, device, context=54)
    expected = generate_uncached(model, PROMPT_A, 5)  # fills the context exactly
    generation = model.generate_ids(PROMPT_A, 6)
    assert [next(generation) for _ in range(5)] == expected
    with pytest.raises(ContextFullError, match="context of 54 tokens is full"):
        next(generation)
    for call in model.generate_ids, model.logits:
        with pytest.raises(ContextFullError, match=r"100 tokens.*holds 54"):
            call(PROMPT_A + PROMPT_B)


@pytest.mark.many_kernels
def test_nan_logits_raise(device, tmp_path):
    edited_model = EditedModel(get_tiny_model("llama").to_gguf())
    edited_model.tensors["output.weight"][300, 0] = np.nan
    model = load_model(edited_model.write(tmp_path / "nan.gguf"), device, 64)
    for temperature in 0, 1:
        with pytest.raises(QuantlaneError, match="NaN"):
            next(model.generate_ids(PROMPT_A, 4, temperature=temperature))
    with pytest.raises(QuantlaneError, match="NaN"):
        model.logits(PROMPT_A)


def test_invalid_arguments_raise_before_generation():
    model = load_tiny_model()
    for ids, options, error in [
        ([], {}, ValueError),
        ([448], {}, ValueError),
        ([-1], {}, ValueError),
        ([1.5], {}, TypeError),
        ([[1]], {}, TypeError),
        ("text", {}, TypeError),
        ([1], {"max_tokens": -1}, ValueError),
        ([1], {"temperature": -1}, ValueError),
        ([1], {"temprature": 1}, TypeError),
    ]:
        with pytest.raises(error):
            model.generate_ids(ids, **options)
    assert list(model.generate_ids([1], 0)) == []
    assert model.logits([]).shape == (0, 448)


def test_model_recovers_from_device_error_at_any_launch(family, monkeypatch):
    model = load_tiny_model(family)
    expected = generate_uncached(model, PROMPT_A + PROMPT_B[:5], 4)
    thread_pool = model.device.thread_pool
    run_launches = model.device.thread_pool.run_launches

    def run_with_injected_error(table, launch_count, **_):
        calls.append(launch_count)
        if len(calls) == failing_call:
            run_launches(table, (launch_count + 1) // 2)
            raise DeviceError("injected")
        run_launches(table, launch_count)

    monkeypatch.setattr(thread_pool, "run_launches", run_with_injected_error)
    for failing_call in range(1, 1000):
        calls = [None] * 1000
        generate_uncached(model, PROMPT_A[:20], 2)
        calls = []
        try:
            list(model.generate_ids(PROMPT_A, 4))
        except DeviceError:
            assert list(model.generate_ids(PROMPT_A + PROMPT_B[:5], 4)) == expected, failing_call
        else:
            break
    assert 5 < failing_call < 999


@pytest.mark.many_kernels
def test_interleaved_generations_match_sequential_output(family, device):
    model = load_tiny_model(family, device)
    expected = [generate_uncached(model, prompt[:20], 4) for prompt in (PROMPT_A, PROMPT_B)]
    paused_generation = model.generate_ids(PROMPT_A[:9], 9)
    next(paused_generation)
    pairs = zip(model.generate_ids(PROMPT_A[:20], 4), model.generate_ids(PROMPT_B[:20], 4))
    assert [list(output) for output in zip(*pairs)] == expected


def test_concurrent_threads_match_sequential_output(family):
    model = load_tiny_model(family)
    prompts = [PROMPT_A, PROMPT_B, PROMPT_A[:20], PROMPT_B[:33]] * 2
    expected = [generate_uncached(model, prompt, 20) for prompt in prompts]
    paused_generation = model.generate_ids(PROMPT_A, 20)
    initial_output = next(paused_generation)
    with ThreadPoolExecutor(4) as pool:
        outputs = pool.map(lambda ids: list(model.generate_ids(ids, 20)), prompts, timeout=60)
        assert list(outputs) == expected
    assert [initial_output, *paused_generation] == expected[0]


def test_busy_thread_does_not_starve_other_threads():
    model = load_tiny_model()
    main_thread_outputs = []

    def generate_until_main_thread_finishes():
        for request_count in range(1, 2000):
            list(model.generate_ids(PROMPT_A[:3], 5))
            if main_thread_outputs:
                return request_count

    with ThreadPoolExecutor(1) as pool:
        background_future = pool.submit(generate_until_main_thread_finishes)
        main_thread_outputs.append([list(model.generate_ids(PROMPT_B[:3], 5)) for _ in range(10)])
        assert background_future.result() is not None


def test_progress_callback_can_call_model():
    model = load_tiny_model()
    shapes = set()
    output = list(
        model.generate_ids(
            PROMPT_A, 3, progress=lambda *_: shapes.add(model.logits(PROMPT_B).shape)
        )
    )
    assert (output, shapes) == (generate_uncached(model, PROMPT_A, 3), {(50, 448)})


def get_resident_bytes():
    if sys.platform != "linux":
        pytest.skip("only Linux releases freed memory predictably")
    return psutil.Process().memory_info().rss


def test_memory_is_constant_over_20000_tokens():
    model = load_tiny_model("qwen35", context=300, chunk=64, cache_tokens=1024)
    rng = np.random.default_rng(0)

    def run_requests(request_count):
        for _ in range(request_count):
            prompt = rng.integers(400, size=rng.integers(1, 100))
            assert len(list(model.generate_ids(prompt, 200))) == 200

    for length in range(1, 65):
        generate_uncached(model, (PROMPT_A + PROMPT_B)[:length], 2)
    initial_bytes = get_resident_bytes()
    kernel_count = len(model.device.kernels)
    run_requests(100)
    assert get_resident_bytes() - initial_bytes < 8e6
    assert len(model.device.kernels) == kernel_count


def test_memory_is_constant_over_50_loads():
    def load_and_generate():
        model = load_tiny_model("qwen35moe")  # the model takes 4 MB
        next(model.generate("The quick brown fox", 3))
        return weakref.ref(model)

    load_and_generate()
    gc.collect()
    gc.disable()  # a model must be freed as soon as it is dropped
    try:
        initial_bytes = get_resident_bytes()
        assert all(load_and_generate()() is None for _ in range(50))
        assert get_resident_bytes() - initial_bytes < 20e6
    finally:
        gc.enable()
