"""Measure the CPU's hardware limits: memory read bandwidth and peak int8 throughput."""

import time

import numpy as np

import quantlane as ql
from quantlane.arrays import zeros
from quantlane.devices import get_device
from quantlane.lang import Variable, grid_position, i16, i32, loop, total
from quantlane.lang.cpu.targets import get_cpu_target
from quantlane.ops.bandwidth import measure_read_bandwidth

ACCUMULATOR_COUNT = 12


def int8_dot_kernel(data, iteration_count):
    """Run int8 dot products in registers, using the CPU's fastest accumulation type."""
    target = get_cpu_target()
    (task_index,) = grid_position()
    words = data.load(task_index, 0, lanes=target.lanes)
    accumulator_type = i16 if target.has_int16_accumulation else i32
    accumulators = [
        Variable((words + i).bitcast(accumulator_type)) for i in range(ACCUMULATOR_COUNT)
    ]
    for _ in loop(iteration_count):
        for accumulator in accumulators:
            if target.has_int16_accumulation:
                accumulator.set(
                    target.insert_optimization_barrier(
                        accumulator + target.dot2(words, accumulator)
                    )
                )
            else:
                accumulator.set(target.dot_codes(words, words, accumulator))
    data.store(task_index, 0, value=total(accumulators).bitcast(i32))


def measure_int8_throughput(device, tasks_per_thread):
    """Return operations per second, counting a multiply-add as two operations."""
    task_count = tasks_per_thread * device.thread_pool.thread_count
    iteration_count = 100_000
    data = zeros((task_count, 16), np.uint32, device)
    start_time = time.perf_counter()
    device.launch(int8_dot_kernel, (task_count,), data, iteration_count)
    elapsed_seconds = time.perf_counter() - start_time
    return (
        task_count * iteration_count * ACCUMULATOR_COUNT * 8 * device.target.lanes / elapsed_seconds
    )


def measure_int8_peak(device):
    return max(measure_int8_throughput(device, 64) for _ in range(6))


if __name__ == "__main__":
    device = get_device("cpu")
    max_thread_count = device.thread_pool.thread_count
    for thread_count in sorted({1, min(4, max_thread_count), max_thread_count}):
        ql.set_num_threads(thread_count)
        bandwidth_gbps = measure_read_bandwidth(device) / 1e9
        peak_gops = measure_int8_peak(device) / 1e9
        print(f"{thread_count} threads: read {bandwidth_gbps:.1f} GB/s, int8 {peak_gops:.0f} GOP/s")
