"""Requests that share steps and KV pages produce the same output as when run sequentially."""

import asyncio
import gc
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from edited_models import EditedModel
from tiny_models import TinyModel, compute_mean_kl, get_tiny_model

import quantlane as ql
from quantlane.engine.runner.model_runner import ModelRunner

# The F16 KV cache can flip a near tie. For these prompts, the top logit's margin is 0.004.
RNG = np.random.default_rng(1127)
SHARED_PREFIX = RNG.integers(5, 400, 90).tolist()
PROMPTS = [
    SHARED_PREFIX[:prefix_length] + RNG.integers(5, 400, suffix_length).tolist()
    for prefix_length, suffix_length in [
        (90, 3),
        (0, 1),
        (70, 40),
        (90, 0),
        (0, 130),
        (64, 0),
        (90, 0),
        (20, 9),
    ]
]


def load_tiny_model(family="llama", device="cpu", **options):
    path = get_tiny_model(family).to_gguf() if isinstance(family, str) else family
    return ql.load_model(
        path, device, **{"context": 256, "precision": "exact", "chunk": 48} | options
    )


def generate_sequentially(model, prompts, token_count, **options):
    outputs = []
    for prompt in prompts:
        model.reset()
        outputs.append(list(model.generate_ids(prompt, token_count, **options)))
    model.reset()
    return outputs


def get_token_ids(completions):
    return [completion.token_ids for completion in completions]


@pytest.fixture
def batch_sizes(monkeypatch):
    """Record the sequence count of each step."""
    sizes = []
    execute = ModelRunner.execute

    def record_size(self, step):
        sizes.append(len(step.requests))
        return execute(self, step)

    monkeypatch.setattr(ModelRunner, "execute", record_size)
    return sizes


@pytest.mark.many_kernels
@pytest.mark.parametrize("family", ["llama", "qwen3moe", "qwen35"])
@pytest.mark.parametrize(
    "limits", [{}, {"cache_tokens": 256, "max_batch": 3}], ids=["default-limits", "low-limits"]
)
def test_batched_output_matches_sequential_output(family, limits, device):
    model = load_tiny_model(family, device, **limits)
    expected = generate_sequentially(model, PROMPTS, 70)
    assert get_token_ids(model.generate_batch(PROMPTS, 70)) == expected


@pytest.mark.exhaustive
@pytest.mark.every_device
def test_batched_output_matches_reference_on_every_device(device):
    tiny_model = get_tiny_model("qwen35")
    model = load_tiny_model("qwen35", device, context=128, chunk=128, cache_format="Q8_0")
    prompts = [
        SHARED_PREFIX[:70],
        SHARED_PREFIX[:70],
        SHARED_PREFIX[:66] + SHARED_PREFIX[:5],
        SHARED_PREFIX[9:20],
    ]
    for prompt, output_ids in zip(prompts, get_token_ids(model.generate_batch(prompts, 4))):
        logits = tiny_model.logits(prompt + output_ids)[len(prompt) - 1 : -1]
        assert (
            logits.max(axis=1) - logits[np.arange(4), output_ids]
        ).max() < 0.05  # allow near ties


def test_sliding_window_layers_free_pages_outside_window(tmp_path):
    with pytest.warns(UserWarning, match="llama.cpp"):
        path = TinyModel("mistral", tmp_path, sliding_window=20).to_gguf()
    model = load_tiny_model(path, context=4096)
    expected = generate_sequentially(model, PROMPTS, 70)
    assert get_token_ids(model.generate_batch(PROMPTS, 70)) == expected
    model = load_tiny_model(path, context=4096)
    assert len(list(model.generate_ids(SHARED_PREFIX * 30, 1000))) == 1000
    assert sum(model.stats[2:]) <= 6


def test_requests_have_independent_sampling_params_and_rng():
    model = load_tiny_model()
    settings = [{"temperature": 0.5 * i, "top_k": 5 * i, "seed": i} for i in range(len(PROMPTS))]
    expected = [
        generate_sequentially(model, [p], 20, **options)[0] for p, options in zip(PROMPTS, settings)
    ]
    generations = [model.generate_ids(p, 20, **options) for p, options in zip(PROMPTS, settings)]
    assert [list(tokens) for tokens in zip(*zip(*generations))] == expected


def test_completion_reports_text_token_ids_and_finish_reason():
    model = load_tiny_model("qwen3", context=40)
    [tokens] = generate_sequentially(model, [model.tokenizer.encode_prompt("The quick")], 12)
    text = model.tokenizer.decode(tokens)
    decode = model.tokenizer.decode
    generation = model.generate("The quick", 12)
    next(generation)
    expected = ql.Completion(text, tokens, "length", generation.usage, content=text)
    assert generation.result() == generation.result() == expected
    stop_string_completion = model.generate("The quick", 12, stop=text[6:9]).result()
    assert stop_string_completion.text == text[: text.index(text[6:9])]
    assert stop_string_completion.finish_reason == "stop"
    [stop_id_completion] = model.generate_batch(["The quick"], 12, stop_ids=iter(tokens[5:6]))
    ids_before_stop = tokens[: tokens.index(tokens[5])]
    assert (stop_id_completion.text, stop_id_completion.token_ids) == (
        decode(ids_before_stop),
        ids_before_stop,
    )
    assert stop_id_completion.finish_reason == "stop"
    [full_context_completion] = model.generate_batch([SHARED_PREFIX[:38]])
    assert len(full_context_completion.token_ids) == 3
    assert full_context_completion.finish_reason == "length"
    assert full_context_completion.text == decode(full_context_completion.token_ids)
    assert model.generate_batch([]) == []


def test_chat_batch_matches_chat_and_shows_progress_on_tty(monkeypatch, capsys):
    model = load_tiny_model("qwen35")
    conversations = [[{"role": "user", "content": text}] for text in ("Hi", "The quick fox?")]
    expected = ["".join(model.chat(messages, 9)) for messages in conversations]
    assert [completion.text for completion in model.chat_batch(conversations, 9)] == expected
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    model.chat_batch(conversations, 9)
    assert "2/2" in capsys.readouterr().err


def test_batch_is_validated_before_first_step(batch_sizes):
    model = load_tiny_model()
    with pytest.raises(ql.ContextFullError, match=r"prompt 2 of the batch.*270 tokens"):
        model.generate_batch([[1], [2], SHARED_PREFIX * 3])
    with pytest.raises(TypeError, match="list of prompts"):
        model.generate_batch("one text")
    with pytest.raises(ql.ContextFullError, match="larger cache_tokens"):
        load_tiny_model(cache_tokens=64).generate_ids(SHARED_PREFIX)
    assert not batch_sizes


@pytest.mark.parametrize("family", ["llama", "qwen35"])
def test_prefix_cache_retains_many_conversations(family):
    model = load_tiny_model(family)
    texts = [RNG.integers(5, 400, 100).tolist() for _ in range(20)]
    texts = [text + list(model.generate_ids(text, 5)) for text in texts]
    for text in texts:
        assert model.generate_ids([*text, 7], 1).result().usage.computed_prompt_tokens == 2


def test_interleaved_generations_are_batched_and_prefilled_once(batch_sizes):
    model = load_tiny_model()
    generations = [model.generate_ids(prompt, 30) for prompt in (PROMPTS[1], PROMPTS[4])]
    assert len(list(zip(*generations))) == 30
    assert [generation.usage.computed_prompt_tokens for generation in generations] == [1, 130]
    assert len(batch_sizes) < 40


def test_generations_exceeding_thread_count_are_batched(batch_sizes):
    model = load_tiny_model()
    expected = generate_sequentially(model, PROMPTS[:5], 40)
    generations = [model.generate_ids(prompt, 40) for prompt in PROMPTS[:5]]
    batch_sizes[:] = []
    with ThreadPoolExecutor(4) as pool:
        actual = [list(pool.map(next, generations, timeout=60)) for _ in range(40)]
    assert [list(tokens) for tokens in zip(*actual)] == expected
    assert len(batch_sizes) < 80


def test_async_tasks_are_batched_and_support_cancellation(batch_sizes):
    model = load_tiny_model(max_batch=5)
    expected = generate_sequentially(model, PROMPTS, 40)

    async def collect_tokens(prompt, token_count=40):
        return [token async for token in model.generate_ids(prompt, token_count)]

    async def run_tasks():
        cancelled_task = asyncio.create_task(collect_tokens([9], 200))
        tasks = [asyncio.create_task(collect_tokens(prompt)) for prompt in PROMPTS]
        await asyncio.sleep(0)
        cancelled_task.cancel()
        return await asyncio.wait_for(asyncio.gather(*tasks), 60)

    batch_sizes.clear()
    assert asyncio.run(run_tasks()) == expected
    assert len(batch_sizes) < 4 * 40


def test_async_generation_buffers_a_bounded_token_count():
    model = load_tiny_model()
    [expected] = generate_sequentially(model, [[9]], 100)

    async def run_tasks():
        generation = model.generate_ids([9], 100)
        first_item = await anext(deltas := generation.deltas())
        while generation.request.generated_token_count < 32:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.2)  # generation must stay paused during this sleep
        return [first_item], list(deltas.iter_available()), [delta async for delta in deltas]

    delta_groups = asyncio.run(asyncio.wait_for(run_tasks(), 60))
    assert len(delta_groups[1]) in (31, 32)
    assert [
        token for delta_group in delta_groups for delta in delta_group for token in delta.token_ids
    ] == expected


def test_generate_accepts_token_ids():
    model = load_tiny_model()
    ids = model.tokenizer.encode_prompt("The quick")
    assert list(model.generate(ids, 9)) == list(model.generate("The quick", 9))


def test_closed_or_garbage_collected_generation_frees_pages():
    model = load_tiny_model(max_batch=2)
    closed_generation = model.generate_ids(PROMPTS[0])
    dropped_generation = model.generate_ids(PROMPTS[4])
    next(closed_generation)
    next(dropped_generation)
    assert model.stats[:3] == (2, 0, 2 + 3)
    closed_generation.close()
    assert model.stats[:4] == (1, 0, 3, 2)
    del dropped_generation
    assert model.stats[:4] == (0, 0, 0, 5)


@pytest.mark.exhaustive
def test_no_kernel_compiles_after_warmup():
    model = load_tiny_model("qwen35", chunk=32, max_batch=6, precision="fast")
    model.warm_up()
    kernels = set(model.device.kernels)
    for batch_size in range(1, len(PROMPTS)):
        model.generate_batch(
            [prompt[batch_size:] or [1] for prompt in PROMPTS[:batch_size]], 3, temperature=1
        )
    assert set(model.device.kernels) - kernels == set()


def test_nan_logits_do_not_affect_other_requests(tmp_path):
    edited_model = EditedModel(get_tiny_model("llama").to_gguf())
    nan_token_id = 3
    edited_model.tensors["token_embd.weight"][nan_token_id] = np.nan
    model = load_tiny_model(edited_model.write(tmp_path / "nan.gguf"), chunk=128)
    # The first two prompts share KV pages.
    prompts = [[*SHARED_PREFIX[:70], nan_token_id, 9], [*SHARED_PREFIX[:70], 8], SHARED_PREFIX[5:]]
    expected = generate_sequentially(model, prompts[1:], 4)
    cached_prompt = SHARED_PREFIX[::-1]
    list(model.generate_ids(cached_prompt, 1))
    with pytest.raises(ql.QuantlaneError, match="NaN") as exc_info:
        model.generate_batch(prompts, 4)
    failed_completion, *other_completions = exc_info.value.completions
    assert (failed_completion, get_token_ids(other_completions)) == (None, expected)
    assert model.generate_ids(cached_prompt, 1).result().usage.computed_prompt_tokens == 0


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty"])
@pytest.mark.parametrize("penalty", [-1e300, 1e300])
def test_extreme_penalties_produce_finite_logits(name, penalty):
    token_ids = list(load_tiny_model().generate_ids(SHARED_PREFIX, 9, **{name: penalty}))
    assert len(set(token_ids)) == (1 if penalty < 0 else 9)


def test_callback_exception_does_not_affect_other_requests():
    model = load_tiny_model()
    [expected] = generate_sequentially(model, PROMPTS[:1], 9)
    unaffected_generation = model.generate_ids(PROMPTS[0], 9)
    first_item = next(unaffected_generation)
    with pytest.raises(ZeroDivisionError):
        next(
            model.generate_ids(
                PROMPTS[4], 9, progress=lambda computed_count, _: 1 / (computed_count < 48)
            )
        )
    assert [first_item, *unaffected_generation] == expected


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs signal.setitimer")
@pytest.mark.parametrize("family", ["llama", "qwen35"])
def test_keyboard_interrupt_does_not_affect_other_requests(family):
    model = load_tiny_model(family, cache_tokens=512)
    delay_rng = random.Random(0)
    expected = generate_sequentially(model, PROMPTS, 8)
    actual = []
    stop_event = threading.Event()

    def generate_until_stopped():
        while not stop_event.is_set():
            actual.append(list(model.generate_ids(PROMPTS[2], 8)))

    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    thread = threading.Thread(target=generate_until_stopped)
    thread.start()
    gc.disable()  # Python ignores a KeyboardInterrupt raised in Hypothesis's GC callback
    try:
        for _ in range(300):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay_rng.uniform(1e-5, 1e-2))
                for _ in range(1000):
                    assert get_token_ids(model.generate_batch(PROMPTS[:2], 8)) == expected[:2]
    finally:
        gc.enable()
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
        stop_event.set()
        thread.join(60)
    assert actual and all(output_ids == expected[2] for output_ids in actual)
    assert get_token_ids(model.generate_batch(PROMPTS, 8)) == expected


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_can_chat_while_parent_threads_generate():
    model = load_tiny_model("qwen35")
    stop_event = threading.Event()
    messages = [{"role": "user", "content": "Hi"}]
    expected = "".join(model.chat(messages, 8))

    def chat_until_stopped():
        while not stop_event.is_set():
            model.chat_batch([messages] * 3, 30)

    thread = threading.Thread(target=chat_until_stopped)
    thread.start()
    try:
        for _ in range(8):
            if not (child_pid := os.fork()):
                signal.alarm(60)
                try:
                    os._exit("".join(model.chat(messages, 8)) != expected)
                finally:
                    os._exit(2)
            assert os.waitpid(child_pid, 0)[1] == 0
    finally:
        stop_event.set()
        thread.join(60)


def test_kv_cache_stops_growing_when_out_of_memory(monkeypatch):
    model = load_tiny_model()
    expected = generate_sequentially(model, PROMPTS, 70)
    model = load_tiny_model()

    def raise_out_of_memory(*_, **__):
        raise ql.OutOfMemoryError("out of memory")

    monkeypatch.setattr("quantlane.engine.kv_cache.storage.empty", raise_out_of_memory)
    assert get_token_ids(model.generate_batch(PROMPTS, 70)) == expected


@pytest.mark.parametrize(("format", "max_kl"), [("q8_0", 1e-3), ("Q4_0", 0.2)])
def test_quantized_kv_cache_has_bounded_error(format, max_kl):
    tiny_model = get_tiny_model("qwen3")
    ids = tiny_model.make_prompt()
    model = load_tiny_model("qwen3", cache_format=format)
    assert 1e-6 < compute_mean_kl(tiny_model.logits(ids), model.logits(ids)) < max_kl
    expected = generate_sequentially(model, PROMPTS[:3], 5)
    assert get_token_ids(model.generate_batch(PROMPTS[:3], 5)) == expected


@pytest.mark.parametrize(
    "invalid_options", [{"max_batch": 0}, {"cache_tokens": 1.5}, {"cache_format": "Q4_K"}]
)
def test_invalid_load_options_raise(invalid_options):
    with pytest.raises((ValueError, TypeError), match=next(iter(invalid_options))):
        load_tiny_model(**invalid_options)
