"""The scheduler with a fake runner, under random arrivals, cancellations, errors and few pages.

The fake model hashes everything that a token attends to, in its pages and in its state. A page that
is stale, wrongly shared or released too early therefore changes the output.
"""

from array import array
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from quantlane.api.generation import Generation
from quantlane.engine.core import EngineCore
from quantlane.engine.interface import RunnerOutput
from quantlane.engine.kv_cache.manager import STATE_POOL_INDEX, KVCacheManager
from quantlane.engine.kv_cache.page_pool import PagePool, get_common_prefix_length
from quantlane.engine.kv_cache.storage import CacheGrowthError
from quantlane.engine.loop import Engine
from quantlane.engine.request import MAX_UNCONSUMED_TOKENS, Request
from quantlane.engine.sampling_params import SamplingParams
from quantlane.engine.scheduler import Scheduler
from quantlane.engine.spec_decode.policy import (
    MAX_DRAFT_LENGTH,
    DraftProfile,
    SpeculationPolicy,
    StepCost,
)
from quantlane.errors import DeviceError
from quantlane.ops.attention import PAGE_SIZE
from quantlane.ops.sequence_state import ZERO_FILL_INDEX

CONTEXT_LENGTH = 5 * PAGE_SIZE
VOCABULARY_SIZE = 50


class InjectedError(DeviceError):
    pass


class FakeModel:
    """A fake model runner that needs no device, and owns a scheduler and an engine."""

    def __init__(
        self,
        window_sizes=(CONTEXT_LENGTH,),
        is_recurrent=False,
        extra_page_count=100,
        max_state_count=100,
        max_batch=8,
        token_budget=PAGE_SIZE,
        use_async_scheduling=False,
        use_drafts=False,
    ):
        self.window_sizes = window_sizes
        self.is_recurrent = is_recurrent
        self.pool_memory = [defaultdict(dict) for _ in range(len(window_sizes) + 1)]
        self.last_tokens = {}
        self.step_token_counts = []
        self.tokens_until_error = None
        self.should_fail_growth = False
        page_counts = [
            min(CONTEXT_LENGTH // PAGE_SIZE, -(-(window_size + token_budget) // PAGE_SIZE) + 1)
            for window_size in window_sizes
        ]
        self.pool_sizes = [*page_counts, 1]
        max_sizes = [*(count + extra_page_count for count in page_counts), max_state_count]
        self.pools = [
            PagePool(
                size, size + 3, lambda requested_size, limit=max_size: min(requested_size, limit)
            )
            for size, max_size in zip(self.pool_sizes, max_sizes)
        ]
        policy = SpeculationPolicy(DraftProfile(), StepCost(0.02, 0), token_budget)
        scheduler = Scheduler(
            KVCacheManager(self.pools, window_sizes, is_recurrent),
            max_batch,
            token_budget,
            policy if use_drafts else None,
        )
        self.engine = Engine(EngineCore(scheduler, self, use_async_scheduling))

    def generate(self, prompt, max_tokens, stop_ids=(), checkpoint=None, **options):
        snapshot_positions = {min(checkpoint or len(prompt), len(prompt))}
        request = Request(
            array("i", prompt), max_tokens, SamplingParams(**options), stop_ids, snapshot_positions
        )
        return Generation(self.engine, request, str)

    def generate_reference(self, prompt, max_tokens, stop_ids=()):
        """Return the output of a request that runs alone, without pools or a scheduler."""
        pages = defaultdict(dict)
        state = {"hidden": 0}
        tokens = list(prompt)
        for position in range(len(prompt) + max_tokens - 1):
            self.compute_token(
                lambda pool_index, i: pages[pool_index, i // PAGE_SIZE],
                state,
                position,
                tokens[position],
            )
            if position + 1 == len(tokens):
                if state["hidden"] % VOCABULARY_SIZE in stop_ids:
                    break
                tokens.append(state["hidden"] % VOCABULARY_SIZE)
        return tokens[len(prompt) :]

    def compute_token(self, get_page, state, position, token):
        hidden = hash((token, state["hidden"] if self.is_recurrent else 0))
        for pool_index, window_size in enumerate(self.window_sizes):
            get_page(pool_index, position)[position % PAGE_SIZE] = hidden
            window = range(max(position + 1 - window_size, 0), position + 1)
            hidden = hash(tuple(get_page(pool_index, i)[i % PAGE_SIZE] for i in window))
        state["hidden"] = hidden

    def execute(self, step):
        if step.pool_sizes != self.pool_sizes and self.should_fail_growth:
            self.should_fail_growth = False
            raise CacheGrowthError
        self.pool_sizes = step.pool_sizes
        for pool_index, source_index, target_index in step.page_copies:
            memory = self.pool_memory[pool_index]
            is_zero_fill = source_index == ZERO_FILL_INDEX
            memory[target_index] = {"hidden": 0} if is_zero_fill else dict(memory[source_index])
        self.step_token_counts.append([request.token_count for request in step.requests])
        drafts = [self.propose_draft(request) for request in step.requests]
        sampled_tokens = list(map(self.run_request, step.requests, drafts))
        return SimpleNamespace(draft_tokens=drafts, output=RunnerOutput(sampled_tokens, {}, {}))

    def sample(self, forward_pass, logits_edits):
        return lambda: forward_pass.output

    def cancel_cache_growth(self):
        return self.pool_sizes

    def reset_after_fork(self, was_stepping):
        pass

    def propose_draft(self, request):
        """Return the expected tokens as the draft, but corrupt ids that are multiples of 6."""
        if not request.draft_length:
            return []
        correct_tokens = self.generate_reference(request.token_ids, request.draft_length)
        return [token + (token % 6 == 0) for token in correct_tokens]

    def run_request(self, request, draft):
        def get_page(pool_index, position):
            page_id = request.page_tables[pool_index][position // PAGE_SIZE]
            assert page_id < self.pool_sizes[pool_index]
            return self.pool_memory[pool_index][page_id]

        assert request.state_index < self.pool_sizes[STATE_POOL_INDEX]
        state = self.pool_memory[STATE_POOL_INDEX][request.state_index]
        tokens = [*request.token_ids, *draft, self.last_tokens.get(request.state_index)]
        next_tokens = [state["hidden"] % VOCABULARY_SIZE]
        for position in range(request.start_position, request.start_position + request.token_count):
            self.compute_token(get_page, state, position, tokens[position])
            self.raise_if_error_is_due()
            next_tokens.append(state["hidden"] % VOCABULARY_SIZE)
        self.last_tokens[request.state_index] = next_tokens[-1]
        next_tokens = next_tokens[-1 - len(draft) :]
        return next_tokens[: get_common_prefix_length(draft, next_tokens) + 1]

    def raise_if_error_is_due(self):
        if self.tokens_until_error is not None:
            self.tokens_until_error -= 1
            if self.tokens_until_error < 0:
                self.tokens_until_error = None
                raise InjectedError

    def assert_all_pages_are_released(self):
        self.engine.call_between_steps(lambda core: None)
        for pool in self.pools:
            assert not pool.ref_counts
            assert sorted([*pool.free_pages, *pool.cached_pages]) == list(range(pool.page_count))


class ConsumerStateMachine(RuleBasedStateMachine):
    @initialize(
        window_sizes=st.sampled_from([(CONTEXT_LENGTH,), (70,), (10, CONTEXT_LENGTH), ()]),
        is_recurrent=st.booleans(),
        extra_page_count=st.sampled_from([0, 1, 4, 30]),
        max_state_count=st.sampled_from([1, 3, 30]),
        max_batch=st.sampled_from([1, 3, 8]),
        token_budget=st.sampled_from([7, 64, 100]),
        use_async_scheduling=st.booleans(),
        use_drafts=st.booleans(),
    )
    def create_model(self, **options):
        options["is_recurrent"] |= not options["window_sizes"]
        self.model = FakeModel(**options)
        self.sequences = [[1] * 200, list(range(50)) * 4]
        self.active = []  # pairs of a generation and an iterator of its expected tokens

    @rule(
        sequence_index=st.integers(0, 99),
        prefix_length=st.sampled_from([0, 1, 30, 63, 64, 65, 128, 150, 999]),
        suffix_length=st.sampled_from([0, 0, 1, 2, 40, 64]),
        max_tokens=st.sampled_from([1, 2, 20, 90]),
        stop_ids=st.sampled_from([(), (7,)]),
        checkpoint=st.sampled_from([None, 20, 64]),
        partial_page_reuse=st.booleans(),
        read_count=st.sampled_from([0, 1, 1, 99]),
    )
    def add_request(
        self,
        sequence_index,
        prefix_length,
        suffix_length,
        max_tokens,
        stop_ids,
        checkpoint,
        partial_page_reuse,
        read_count,
    ):
        """The prompt extends an earlier sequence, or a prefix of an earlier sequence."""
        prefix = self.sequences[sequence_index % len(self.sequences)][:prefix_length]
        prompt = (prefix + [len(self.sequences)] * suffix_length)[:230] or [0]
        expected = self.model.generate_reference(prompt, max_tokens, stop_ids)
        self.sequences.append(prompt + expected)
        generation = self.model.generate(
            prompt, max_tokens, stop_ids, checkpoint, partial_page_reuse=partial_page_reuse
        )
        self.active.append((generation, iter(expected)))
        self.read_tokens(len(self.active) - 1, read_count)

    @precondition(lambda self: self.active)
    @rule(index=st.integers(0, 99), token_count=st.sampled_from([1, 5, 40]))
    def read_tokens(self, index, token_count):
        generation, expected = self.active[index % len(self.active)]
        try:
            for _ in range(token_count):
                assert next(generation, None) == next(expected, None)
        except InjectedError:
            del self.active[index % len(self.active)]

    @precondition(lambda self: self.active)
    @rule(index=st.integers(0, 99), should_close=st.booleans())
    def abandon_request(self, index, should_close):
        generation, _ = self.active.pop(index % len(self.active))
        if should_close:
            generation.close()

    @rule(token_count=st.integers(0, 100))
    def inject_device_error(self, token_count):
        self.model.tokens_until_error = token_count

    @rule()
    def fail_next_cache_growth(self):
        self.model.should_fail_growth = True

    @rule()
    def reset_prefix_cache(self):
        self.model.engine.call_between_steps(lambda core: core.scheduler.reset_prefix_cache())

    @invariant()
    def check_backpressure(self):
        for generation, _ in self.active:
            request = generation.request
            unconsumed_count = request.generated_token_count - request.consumed_token_count
            assert unconsumed_count <= MAX_UNCONSUMED_TOKENS + MAX_DRAFT_LENGTH

    def teardown(self):
        if hasattr(self, "model"):  # a run may end before `create_model`
            self.model.tokens_until_error = None
            while self.active:
                generation, expected = self.active[0]
                if not isinstance(generation.request.error, InjectedError):
                    assert list(generation) == list(expected)
                del self.active[0]
            self.model.assert_all_pages_are_released()
            self.model.engine.close()


TestConsumerStateMachine = ConsumerStateMachine.TestCase
TestConsumerStateMachine.settings = settings(
    max_examples=150,
    stateful_step_count=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

MODEL_OPTIONS = {
    "attention": {},
    "window": {"window_sizes": (70, CONTEXT_LENGTH)},
    "recurrent": {"is_recurrent": True},
}


@pytest.fixture(params=MODEL_OPTIONS)
def model(request):
    return FakeModel(**MODEL_OPTIONS[request.param])


def run_until_finished(model, generations):
    requests = [generation.request for generation in generations]
    model.engine.run_until(lambda: all(request.is_finished for request in requests), requests)


def test_shared_prefix_is_computed_once(model):
    generations = [model.generate([1] * 150 + [2 + i] * 5, 3) for i in range(6)]
    run_until_finished(model, generations)
    assert sum(map(sum, model.step_token_counts)) == 150 + 6 * (5 + 2)


def count_cached_tokens(model, prompt):
    generation = model.generate(prompt, 3, partial_page_reuse=False)
    list(generation)
    return len(prompt) - generation.usage.computed_prompt_tokens


@pytest.mark.parametrize("options", MODEL_OPTIONS.values(), ids=MODEL_OPTIONS)
@pytest.mark.parametrize("public_length", [10, PAGE_SIZE, 110])
def test_cached_token_count_does_not_leak_partial_prefix_match(options, public_length):
    public_prefix = [1] * public_length

    def observe_cache_hits(probe_id):
        model = FakeModel(**options)
        count_cached_tokens(model, [*public_prefix, 4, 7, 1, 1])
        suffixes = [probe_id], [probe_id, 20], [probe_id, 21], [probe_id]
        return [count_cached_tokens(model, public_prefix + suffix) for suffix in suffixes]

    assert observe_cache_hits(4) == observe_cache_hits(9)


def test_extended_prompt_reuses_partially_filled_cache_page(model):
    prompt = [1] * 100
    assert count_cached_tokens(model, prompt) == 0
    assert count_cached_tokens(model, prompt) == 100
    assert count_cached_tokens(model, [*prompt, 2, 3]) == 100


def test_chunked_prefill_alternates_with_decode(model):
    streaming_generation = model.generate([1], 30)
    next(streaming_generation)
    model.step_token_counts.clear()
    run_until_finished(model, [model.generate([2] * 4 * PAGE_SIZE, 1)])
    assert [sum(counts) for counts in model.step_token_counts] == [1, PAGE_SIZE] * 4


def test_short_prompt_does_not_wait_for_long_prompt(model):
    long_generation = model.generate([1] * 4 * PAGE_SIZE, 1)
    short_generation = model.generate([2] * 5, 1)
    model.engine.run_until(
        lambda: short_generation.request.is_finished,
        [long_generation.request, short_generation.request],
    )
    assert len(model.step_token_counts) <= 2


def test_sliding_window_releases_old_pages():
    model = FakeModel(window_sizes=(10,), token_budget=16)
    list(model.generate([1] * 5, 300))
    # Only the pages of the sliding window and of the prompt's end are retained.
    assert model.pools[0].page_count <= 4


def test_backpressured_request_is_removed_from_batch():
    model = FakeModel(max_batch=1)
    unread_generation = model.generate([1], 200)
    first_token = next(unread_generation)
    assert list(model.generate([2], 50)) == model.generate_reference([2], 50)
    assert len(model.step_token_counts) <= 1 + MAX_UNCONSUMED_TOKENS + 50
    assert [first_token, *unread_generation] == model.generate_reference([1], 200)


def test_continuous_commands_do_not_starve_requests():
    model = FakeModel()
    generation = model.generate([1], 50)

    def send_commands():
        for _ in range(100_000):
            if model.engine.call_between_steps(lambda core: generation.is_finished):
                return True

    with ThreadPoolExecutor(8) as executor:
        futures = [executor.submit(send_commands) for _ in range(8)]
        assert list(generation) == model.generate_reference([1], 50)
        assert all(future.result(60) for future in futures)


def test_scheduling_is_deterministic():
    def record_steps():
        model = FakeModel()
        generations = [model.generate([index] * 70, 10 * index) for index in range(1, 5)]
        list(zip(*generations))
        list(generations[-1])
        return model.step_token_counts

    expected = record_steps()
    assert all(record_steps() == expected for _ in range(20))
