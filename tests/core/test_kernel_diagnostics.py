"""Tracing rejects Python constructs that are invalid in a kernel, and accepts valid ones."""

from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

from quantlane import argmax
from quantlane.arrays import asarray, zeros
from quantlane.lang import (
    Team,
    Variable,
    break_if,
    forever,
    i32,
    leave,
    loop,
    otherwise,
    shared,
    when,
)

INVALID_KERNELS = []
VALID_KERNELS = []


def expect_error(message):
    return lambda kernel: INVALID_KERNELS.append(pytest.param(kernel, message, id=kernel.__name__))


def expect_result(expected):
    return lambda kernel: VALID_KERNELS.append(pytest.param(kernel, expected, id=kernel.__name__))


@expect_error(
    r"`accumulator` is modified inside the `loop` in accumulate_python_float, line \d+.*`Variable`"
)
def accumulate_python_float(x, out):
    accumulator = 0.0
    for _ in loop(100):
        accumulator += 1.0
    out[0] = accumulator


@expect_error("`Variable`")
def accumulate_traced_value(x, out):
    accumulator = 0.0
    for i in Team().columns(100):
        accumulator += x[i]
    out[0] = accumulator


@expect_error("`Variable`")
def store_running_sum(x, out):
    accumulator = x[0]
    for i in loop(100):
        accumulator = accumulator + x[i]
        out[0] = accumulator


@expect_error("`Variable`")
def increment_pointer(x, out):
    pointer = x.at(0)
    for _ in loop(100):
        out[0] = pointer[0]
        pointer += 1


@expect_error("`Variable`")
def increment_list_item(x, out):
    counts = [0.0, 0.0]
    for _ in loop(100):
        counts[1] += 1.0
    out[0] = counts[1]


@expect_error("`Variable`")
def accumulate_list_item(x, out):
    sums = [x[0], x[1]]
    for i in loop(100):
        sums[1] += x[i]
    out[0] = sums[1]


@expect_error("`Variable`")
def increment_in_closure(x, out):
    def increment_accumulator():
        nonlocal accumulator
        accumulator += 1.0

    accumulator = 0.0
    for _ in loop(100):
        increment_accumulator()
    out[0] = accumulator


@expect_error("`Variable`")
def increment_in_infinite_loop(x, out):
    accumulator = 0.0
    with forever():
        break_if(x[0] <= accumulator)
        accumulator += 1.0


@expect_error("`Variable`")
def assign_in_branch(x, out):
    accumulator = 0.0
    with when(x[0] > 5):
        accumulator = 1.0
    out[0] = accumulator


@expect_error("`Variable`")
def assign_in_both_branches(x, out):
    with when(x[0] > 5):
        accumulator = 1.0
    with otherwise():
        accumulator = 2.0
    out[0] = accumulator


@expect_error(r"defined inside the `when` in use_value_outside_block, line \d+.*`Variable`")
def use_value_outside_block(x, out):
    with when(x[0] > 5):
        accumulator = x[1]
    out[0] = accumulator


@expect_error("`Variable`")
def use_counter_outside_loop(x, out):
    for i in loop(100):
        out[0] = x[i]
    out[0] = x[i]


@expect_error("`Variable`")
def rebind_variable(x, out):
    accumulator = Variable(0.0)
    for i in loop(100):
        accumulator = accumulator + x[i]
    out[0] = accumulator


@contextmanager
def branch_above_threshold(value):
    with when(value > 5):
        yield


@expect_error("`Variable`")
def assign_in_nested_context_manager(x, out):
    accumulator = 0.0
    with branch_above_threshold(x[0]):
        accumulator = 1.0
    out[0] = accumulator


@expect_error("initialize the Variable with 0.0")
def add_float_to_integer_variable(x, out):
    accumulator = Variable(0)
    accumulator += x[0]


@expect_error("`break_if`")
def break_from_loop(x, out):
    for i in loop(100):
        out[0] = x[i]
        break


@expect_error("`leave`")
def return_from_branch(x, out):
    with when(x[0] > 5):
        out[0] = 1.0
        return
    out[0] = 2.0


@expect_error("`break_if`")
def break_from_branch(x, out):
    for i in range(3):
        with when(x[i] > 5):
            break
        out[0] = x[i]


@expect_error("`continue`")
def continue_from_branch(x, out):
    for i in loop(100):
        with when(x[i] > 5):
            continue
        out[0] = x[i]


@expect_error("`leave`")
def return_value_from_branch(x, out):
    def clamp_value(value):
        with when(value > 5):
            return 5.0
        return value

    out[0] = clamp_value(x[0])


@expect_error("inside `loop`")
def break_outside_loop(x, out):
    break_if(x[0] > 5)


@expect_error("has step -1, expected a positive step")
def loop_with_negative_step(x, out):
    for i in loop(99, 0, -1):
        out[0] = x[i]


@expect_error("too many indices")
def pass_too_many_indices(x, out):
    out[0] = x[0, 1]


@expect_result(100)
def accumulate_variable(x, out):
    accumulator = Variable(0.0)
    for _ in loop(100):
        accumulator += 1.0
    out[0] = accumulator


@expect_result(2 * 4950 + 7)
def reuse_dead_names(x, out):
    accumulator = Variable(0.0)
    value = 7.0
    accumulator += value
    for _ in range(2):
        for i in loop(100):
            value = x[i]
            with when(value > 0):
                copies = [value for _ in range(2)]
                accumulator += copies[1]
    value = accumulator
    out[0] = value


@expect_result(3)
def branch_at_trace_time(x, out, has_bias=True):
    for j in range(2):
        for i in loop(3):
            if has_bias:
                bias = x[j]
            if not has_bias:
                continue
            out[0] = x[i] + bias


@expect_result(4)
def exit_blocks_normally(x, out):
    def branch_in_tail_position():
        with when(x[1] > 0):
            out[0] = out[0] + 1

    branch_in_tail_position()
    for j in range(2):
        with when(x[j] > 0), branch_above_threshold(x[9]):
            if j:
                out[0] = out[0] + 1
    with when(
        x[2] > 0  # a multi-line `with` header
    ):
        with when(x[3] > 0):
            for _ in range(1):
                out[0] = out[0] + 1
        with otherwise():
            pass
    with ExitStack() as stack:
        stack.enter_context(when(x[4] > 0))
        out[0] = out[0] + 1
    if x.is_dense:
        with when(x[4] > 0):
            leave()
    else:
        out[0] = 8.0
    out[0] = 9.0


@expect_error("takes 1 positional argument but 2 were given")
def declare_too_few_parameters(x):
    x[0] = 1.0


@expect_result(3.0)
def accept_variadic_arrays(*arrays):
    arrays[1][0] = arrays[0][3]


@expect_error("expect integers, got f32")
def floor_divide_float(x, out):
    out[0] = x[7] // 2


@expect_error("expect integers, got f32")
def compute_float_remainder(x, out):
    out[0] = x[7] % 2


@expect_error("power of two")
def reduce_over_48_threads(x, out):
    team = Team(48)
    out[0] = team.sum(team.load(x, team.thread_id))


def run_kernel(kernel, device):
    out = zeros((1,), np.float32, device)
    device.launch(kernel, (1,), asarray(np.arange(100, dtype=np.float32), device), out)
    return np.asarray(out)[0]


@pytest.mark.smoke
@pytest.mark.parametrize(("kernel", "message"), INVALID_KERNELS)
def test_invalid_kernel_raises_descriptive_error(device, kernel, message):
    with pytest.raises((TypeError, ValueError, IndexError, RuntimeError), match=message):
        run_kernel(kernel, device)


@pytest.mark.parametrize(("kernel", "expected"), VALID_KERNELS)
def test_valid_kernel_returns_expected_result(device, kernel, expected):
    assert run_kernel(kernel, device) == expected


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: x[-1],
        lambda x: x[0, np.int64(-1)],
        lambda x: x.store(-1, 0, value=x[0, 0]),
        lambda x: shared(i32, 4)[-1],
    ],
)
def test_negative_index_is_rejected(device, kernel):
    with pytest.raises(IndexError, match="index -1 is negative"):
        device.launch(kernel, (1,), zeros((2, 2), np.int32, device))


@pytest.mark.parametrize(
    "kernel",
    [
        lambda out: out.at(0).store(1),
        lambda out: out.at(0).atomic_add(1),
        lambda out: out.at(0).atomic_store(1),
    ],
)
def test_store_to_readonly_array_is_rejected(kernel):
    writable_array = zeros((2,), np.int32, "cpu")
    writable_array.device.launch(
        kernel, (1,), writable_array
    )  # the compiled kernel must not be reused
    data = bytes(8)
    for array in np.frombuffer(data, np.int32), np.frombuffer(bytearray(9), np.int32, offset=1):
        with pytest.raises(ValueError, match="argument out, which is a read-only"):
            writable_array.device.launch(kernel, (1,), asarray(array)[1:])
    assert data == bytes(8)


def test_readonly_flag_is_enforced_outside_kernels():
    array = asarray(np.frombuffer(bytes(8), np.int32))
    assert not array.to_numpy_view().flags.writeable
    assert not np.from_dlpack(array).flags.writeable
    with pytest.raises(ValueError, match="read-only"):
        array.fill_from([1, 2])
    with pytest.raises(ValueError, match="out must be a writable"):
        argmax(np.ones((2, 3), np.float32), out=array)


def test_store_through_frozen_pointer_is_rejected(device):
    with pytest.raises(ValueError, match="frozen"):
        device.launch(lambda x: x.at(0).frozen().store(1), (1,), zeros((1,), np.int32, device))
