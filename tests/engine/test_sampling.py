"""Token sampling on the host and on devices."""

import numpy as np
import pytest

from quantlane.arrays import asarray, zeros
from quantlane.engine.runner.sampler import build_sampling_metadata
from quantlane.engine.sampling import Sampler
from quantlane.errors import QuantlaneError
from quantlane.ops.sampling.sampler import INVALID_TOKEN, sample_tokens

LOGITS = np.random.default_rng(0).normal(0, 2, 5000).astype(np.float32)
UNFILTERED = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}


@pytest.mark.parametrize("top_k", [0, 2, 40, 9999])
@pytest.mark.parametrize("top_p", [0.0, 0.3, 0.95, 1.0])
@pytest.mark.parametrize("min_p", [0.0, 0.05])
def test_distribution_matches_transformers(top_k, top_p, min_p):
    torch = pytest.importorskip("torch")
    warpers = pytest.importorskip("transformers.generation.logits_process")
    scores = torch.tensor(LOGITS, dtype=torch.float64)[None]
    for warper in (
        warpers.TopKLogitsWarper(top_k or LOGITS.size),
        warpers.TopPLogitsWarper(top_p),
        warpers.MinPLogitsWarper(min_p),
        warpers.TemperatureLogitsWarper(0.7),
    ):
        scores = warper(None, scores)
    expected = scores[0].softmax(0).numpy()
    ids, probabilities = Sampler(0.7, top_k, top_p, min_p).distribution(LOGITS)
    np.testing.assert_array_equal(ids, np.flatnonzero(expected))
    np.testing.assert_allclose(probabilities, expected[ids], rtol=1e-10)


def test_sample_frequencies_match_distribution():
    sampler = Sampler(**UNFILTERED, seed=1)
    logits = [-np.inf, np.log(0.7), np.log(0.1), -np.inf, np.log(0.2), -np.inf]
    frequencies = np.bincount([sampler.sample(logits) for _ in range(4000)], minlength=6) / 4000
    np.testing.assert_allclose(frequencies, np.exp(logits), atol=0.03)  # four standard deviations
    assert frequencies[[0, 3, 5]].sum() == 0


def test_seeded_sampling_is_identical_for_full_logits_and_candidates():
    full_sampler = Sampler(seed=5)
    candidate_sampler = Sampler(seed=5)
    reseeded_sampler = Sampler(seed=6)
    ids = np.argsort(-LOGITS)[:64].astype(np.int32)
    tokens = [full_sampler.sample(LOGITS) for _ in range(50)]
    assert tokens == [candidate_sampler.sample(LOGITS[ids], ids) for _ in range(50)]
    assert tokens != [reseeded_sampler.sample(LOGITS) for _ in range(50)]


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}])
def test_tie_selects_lowest_token_id(settings):
    assert Sampler(**settings).sample([0, 7, 7, 0]) == 1
    assert Sampler(**settings).sample([7, 7, 0], ids=[9, 4, 2]) == 4


def test_uniform_logits_and_extreme_temperatures_are_supported():
    ids, _ = Sampler(1, 0, 0.25, 0).distribution(np.zeros(4096, np.float16))
    assert ids.tolist() == list(range(1024))
    assert Sampler(1e-320).sample(LOGITS) == LOGITS.argmax()
    assert Sampler(1e300, 0, 1, 0).distribution([3e38, -3e38])[1].tolist() == [0.5, 0.5]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("logits", [[9, np.nan, 1], [np.inf, 0], [-np.inf, -np.inf]])
def test_non_finite_logits_raise(temperature, logits):
    with pytest.raises(QuantlaneError, match=r"NaN|infinite"):
        Sampler(temperature).sample(logits)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *[("temperature", value, ValueError) for value in (-1, np.nan, np.inf)],
        ("temperature", "hot", TypeError),
        ("top_k", -1, ValueError),
        ("top_k", 1.5, TypeError),
        ("top_p", 1.1, ValueError),
        ("min_p", -0.1, ValueError),
        ("seed", -1, ValueError),
    ],
)
def test_invalid_settings_raise(name, value, error):
    with pytest.raises(error, match=name):
        Sampler(**{name: value})


@pytest.mark.parametrize("arguments", [([],), ([[1, 2]],), ([1, 2], [0]), ([1], [0.5])])
def test_invalid_shapes_raise(arguments):
    with pytest.raises(ValueError, match="must be"):
        Sampler().sample(*arguments)


SETTINGS = [
    {"temperature": 0},
    {},
    UNFILTERED,
    {"temperature": 1.7, "top_k": 3, "top_p": 1, "min_p": 0},
    {"temperature": 3, "top_k": 2000, "top_p": 0.9, "min_p": 0},
    {"temperature": 1, "top_k": 0, "top_p": 0.5, "min_p": 0},
    {"temperature": 2, "top_k": 0, "top_p": 1, "min_p": 0.01},
    {"temperature": 1, "top_k": 10**12, "top_p": 0},
    {"temperature": 1e-320},
    {"temperature": 1e300, "min_p": 0},
]


def sample_on_device(device, logits, samplers):
    """Return each row's token, and check the token slots, which are in reverse row order."""
    metadata = np.zeros((len(logits), 8), np.float32)
    metadata[:, :6] = [
        build_sampling_metadata(sampler.params, len(logits) - 1 - row, sampler._rng.random())
        for row, sampler in enumerate(samplers)
    ]
    sampled_ids = zeros((len(logits),), np.int32, device)
    last_token_ids = zeros((len(logits),), np.int32, device)
    sample_tokens(asarray(logits, device), asarray(metadata, device), last_token_ids, sampled_ids)
    np.testing.assert_array_equal(np.asarray(last_token_ids)[::-1], np.maximum(sampled_ids, 0))
    return np.asarray(sampled_ids).tolist()


@pytest.mark.smoke
@pytest.mark.parametrize("vocab_size", [1, 130, 5003])
def test_batch_rows_have_independent_settings_and_seeds(device, vocab_size):
    rng = np.random.default_rng(0)
    logits = rng.normal(-1, 3, (4 * len(SETTINGS), vocab_size)).astype(np.float32)
    shifted_rows = logits[::3] - 50
    logits[::2, 1::7] = -np.inf
    logits[::3] = shifted_rows

    def create_samplers():
        return [Sampler(**settings, seed=seed) for seed, settings in enumerate(4 * SETTINGS)]

    expected = [sampler.sample(row) for sampler, row in zip(create_samplers(), logits)]
    assert sample_on_device(device, logits, create_samplers()) == expected


@pytest.mark.parametrize("temperature", [0, 1])
def test_non_finite_row_does_not_affect_other_rows(device, temperature):
    logits = [[9, np.nan, 1], [0, 70, 0], [np.inf, 0, 0], [-np.inf] * 3, [-np.inf, -np.inf, -3e38]]
    samplers = [Sampler(temperature) for _ in logits]
    expected = [INVALID_TOKEN, 1, INVALID_TOKEN, INVALID_TOKEN, 2]
    assert sample_on_device(device, np.float32(logits), samplers) == expected


def test_greedy_kernel_selects_lowest_token_id_on_tie(device):
    logits = np.zeros((1, 5003), np.float32)
    logits[0, [4000, 333, 1000]] = 7
    assert sample_on_device(device, logits, [Sampler(0)]) == [333]
