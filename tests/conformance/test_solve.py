"""solve_triangular on every device, against SciPy in float64."""

import ml_dtypes
import numpy as np
import pytest
from harness import (
    compute_nmse,
    layouts,
    mark_many_kernels,
    run_guarded,
    seeded_settings,
    upload_guarded,
    use_guard_pages,
)
from hypothesis import given
from hypothesis import strategies as st
from references import solve as reference

import quantlane as ql
from quantlane.devices import get_device
from quantlane.ops.solve import launch_triangular_solve

MAX_NMSE = 1e-10  # f32 rounding gives an NMSE of about 1e-14 on these well-conditioned matrices
SOLVE_MODES = {
    f"{side}{'-unit' * unit}": {"lower": side == "lower", "unit_diagonal": unit}
    for side in ("lower", "upper")
    for unit in (False, True)
}


def make_system(n, k, batch=(), b_batch=None, *, lower=True, unit_diagonal=False):
    """Return well-conditioned `a` and `b`, with NaN in the entries of `a` that must not be read."""
    rng = np.random.default_rng([n, k])
    a = rng.uniform(-1, 1, (*batch, n, n)) / np.sqrt(n)
    a[..., *np.diag_indices(n)] = np.nan if unit_diagonal else rng.uniform(1, 2, (*batch, n))
    a[..., *(np.triu_indices(n, 1) if lower else np.tril_indices(n, -1))] = np.nan
    b = rng.standard_normal((*(batch if b_batch is None else b_batch), n, k), np.float32)
    return a.astype(np.float32), b


def run_scipy_solve(a, b, **options):
    linalg = pytest.importorskip("scipy.linalg")

    def solve(a, b):
        return linalg.solve_triangular(a, b, check_finite=False, **options)

    return np.vectorize(solve, signature="(n,n),(n,k)->(n,k)")(a.astype(float), b.astype(float))


def run_solve(device, a, b, layouts=("contiguous",) * 3, **options):
    """Run with guarded buffers. `layouts` gives the layouts of `a`, `b` and the output."""
    shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:]
    inputs = upload_guarded(a, device, layouts[0]), upload_guarded(b, device, layouts[1])
    output_spec = {"shape": shape, "dtype": b.dtype, "layout": layouts[2]}
    return run_guarded(ql.solve_triangular, *inputs, device=device, **output_spec, **options)


def check_solve(device, *sizes, mode="lower", layouts=("contiguous",) * 3):
    options = SOLVE_MODES[mode]
    a, b = make_system(*sizes, **options)
    actual = run_solve(device, a, b, layouts, **options)
    assert compute_nmse(actual, run_scipy_solve(a, b, **options)) <= MAX_NMSE


@pytest.mark.parametrize("mode", SOLVE_MODES)
def test_reference_matches_scipy(mode):
    a, b = make_system(34, 5, (2, 1), (3,), **SOLVE_MODES[mode])
    actual = reference.solve_triangular(a, b, **SOLVE_MODES[mode])
    assert compute_nmse(actual, run_scipy_solve(a, b, **SOLVE_MODES[mode])) <= 1e-28


@pytest.mark.parametrize("k", [1, 32, 33, 64, 417])
@pytest.mark.parametrize("n", [1, 34, 64, 65, 129])
def test_shapes_match_reference(device, n, k):
    check_solve(device, n, k, (5, 3))


@pytest.mark.parametrize("mode", ["lower", "upper-unit", *mark_many_kernels("upper", "lower-unit")])
@pytest.mark.parametrize(("n", "k"), [(13, 3), (64, 128), (257, 70), (601, 35)])
def test_triangle_and_diagonal_modes_match_reference(device, n, k, mode):
    check_solve(device, n, k, (2,), mode=mode)


@pytest.mark.parametrize("mode", SOLVE_MODES)
@pytest.mark.parametrize("layout", ["contiguous", "column-major"])
def test_cpu_vector_kernel_matches_reference(layout, mode):
    for n, k in (64, 1), (301, 1), (79, 2):
        check_solve(
            get_device("cpu"), n, k, (2,), mode=mode, layouts=(layout, "spaced", "reversed")
        )


@pytest.mark.parametrize(
    "layout", ["offset", *mark_many_kernels("column-major", "spaced", "reversed")]
)
def test_strided_views_match_reference(device, layout):
    check_solve(device, 15, 37, (2, 3), layouts=(layout,) * 3)


@pytest.mark.parametrize("batches", [((), (4,)), ((4,), ()), ((2, 1, 3), (4, 1))], ids=str)
def test_batches_broadcast(device, batches):
    check_solve(device, 9, 5, *batches)


@pytest.mark.parametrize("dtype", [np.float16, *mark_many_kernels(ml_dtypes.bfloat16)])
def test_16_bit_output_is_rounded_once(device, dtype):
    a, b = (values.astype(dtype) for values in make_system(15, 19, (2,)))
    unit_roundoff = float(ml_dtypes.finfo(dtype).eps) / 2  # the output is rounded once
    assert (
        compute_nmse(run_solve(device, a, b, lower=True), run_scipy_solve(a, b, lower=True))
        <= unit_roundoff**2
    )


def test_opposite_triangle_is_ignored(device):
    a = np.float32([[2, np.nan], [1, 4]])
    b = np.float32([[2], [9]])
    assert run_solve(device, a, b, lower=True).tolist() == [[1], [2]]


def test_singular_matrix_does_not_affect_rest_of_batch(device):
    a, b = make_system(34, 33, (3,))
    expected = run_scipy_solve(a, b, lower=True)
    a[1, 20, 20] = 0
    actual = run_solve(device, a, b, lower=True)
    assert not np.isfinite(actual[1, 20]).any()
    assert compute_nmse(actual[::2], expected[::2]) <= MAX_NMSE
    assert compute_nmse(actual[1, :20], expected[1, :20]) <= MAX_NMSE


def test_batch_size_can_exceed_grid_limit(device):
    a, b = make_system(3, 2, (70000,))
    expected = np.linalg.solve(np.tril(a).astype(float), b)
    assert compute_nmse(run_solve(device, a, b, lower=True), expected) <= MAX_NMSE


@pytest.mark.many_kernels
@seeded_settings(10)
@given(
    n=st.integers(1, 70),
    k=st.integers(1, 80),
    batch=st.lists(st.integers(1, 3), max_size=2),
    mode=st.sampled_from(list(SOLVE_MODES)),
    layouts=st.tuples(layouts, layouts, layouts),
)
def test_random_shapes_and_strides_match_reference(device, n, k, batch, mode, layouts):
    check_solve(device, n, k, batch, mode=mode, layouts=layouts)


def test_blocked_solve_replays_in_graph(device):
    a, b = make_system(257, 70, (2,))
    rhs = upload_guarded(0 * b, device)
    with device.record() as graph:
        x = launch_triangular_solve(upload_guarded(a, device), rhs, lower=True)
    for scale in (1, -2):
        rhs.fill_from(scale * b)
        graph.replay()
        assert compute_nmse(x, run_scipy_solve(a, scale * b, lower=True)) <= MAX_NMSE


@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 2), (2, 3, 0)], ids=str)
def test_empty_system_returns_empty_output(device, shape):
    a = np.ones((*shape[:2], shape[1]), np.float32)
    b = np.ones(shape, np.float32)
    assert run_solve(device, a, b, lower=True).shape == shape


@pytest.mark.parametrize("guard_side", ["start", "end"])
@pytest.mark.parametrize("mode", ["lower", "upper-unit"])
def test_memory_accesses_are_in_bounds(guard_side, mode):
    with use_guard_pages(guard_side) as device:
        for n, k in [(1, 1), (7, 3), (34, 9), (65, 33), (259, 67)]:
            check_solve(device, n, k, (2,), mode=mode)
        check_solve(device, 15, 37, (2, 3), mode=mode, layouts=("column-major",) * 3)
