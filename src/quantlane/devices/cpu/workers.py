"""The native side of the thread pool: a leader publishes launches, and workers share the tasks.

The leader publishes a launch by storing its task count in the ticket counter. A thread that
decrements a positive counter runs the corresponding task. The leader waits for tasks, not for
workers, so a parked or slow worker without a task causes no delay. When its time slice expires,
the leader revokes the unclaimed tickets and waits for the claimed tasks, so that no kernel is
running when Python may raise an exception and free memory.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from quantlane.lang import (
    Pointer,
    Tensor,
    Value,
    Variable,
    as_value,
    break_if,
    forever,
    i32,
    i64,
    leave,
    loop,
    maximum,
    otherwise,
    select,
    when,
)
from quantlane.lang.cpu.targets import call_function_pointer, get_cpu_target

# Indices into the job queue, an int64 array. Words with different writers are on separate cache
# lines.
TICKETS_INDEX = 0
FUNCTION_INDEX = 1
ARGUMENTS_INDEX = 2
TASK_COUNT_INDEX = 3
COMPLETED_COUNT_INDEX = 16
NEXT_RANK_INDEX = 32
BUSY_FLAG_INDEX = 48
CLOCK_FUNCTION_INDEX = 49
YIELD_FUNCTION_INDEX = 50
SLEEP_FUNCTION_INDEX = 51
IDLE_TIMEOUT_INDEX = 52
QUEUE_WORD_COUNT = 64
WORDS_PER_LAUNCH = 3  # function address, argument address, task count
# Indices into a job, which stores the leader's progress between time slices.
JOB_NEXT_LAUNCH = 0
JOB_NEXT_TASK = 1
JOB_LAUNCH_COUNT = 2

_SPIN_TIMEOUT_NS = 50_000  # a waiting thread starts to yield after this time
_YIELD_TIMEOUT_NS = 2_000_000  # a waiting thread starts to sleep after this time
_TIME_SLICE_NS = 200_000_000  # the leader returns to Python at this interval to handle Ctrl-C


def run_worker(
    queue: Tensor,
    scratch: Tensor,
    launches: Tensor,
    job: Tensor,
    scratch_address: Value,
    rank: Value,
) -> None:
    """Run the leader if `rank` is 0, or else a follower that returns after the idle timeout.

    A thread with `rank` -1 takes the next unused rank. `scratch` has one slice per rank, and
    `scratch_address` is its address.
    """
    assigned_rank = Variable(rank)
    with when(rank < 0):
        assigned_rank.set(queue.at(NEXT_RANK_INDEX).atomic_add(1))
    scratch_offset = assigned_rank * get_cpu_target().shared_bytes
    worker = _Worker(
        queue.base_pointer,
        scratch.base_pointer + scratch_offset // 8,
        scratch_address + scratch_offset,
    )
    with when(assigned_rank == 0):
        worker.run_leader(launches.base_pointer, job.base_pointer)
    with otherwise():
        worker.run_follower()


class _Worker:
    def __init__(self, queue: Pointer, scratch: Pointer, scratch_address: Value) -> None:
        self.queue = queue
        self.scratch = scratch
        self.scratch_address = scratch_address

    def run_leader(self, launches: Pointer, job: Pointer) -> None:
        """Run the launches of `job` until they complete or the time slice expires."""
        queue = self.queue
        start_ns = self.get_time_ns()
        call_count = Variable(0)
        elapsed_slice_count = Variable(0)

        def check_time_slice() -> None:
            call_count.set(call_count + 1)
            with when(call_count % 8 == 0):
                elapsed_slice_count.set(abs(self.get_time_ns() - start_ns) // _TIME_SLICE_NS)

        for i in loop(job[JOB_NEXT_LAUNCH], job[JOB_LAUNCH_COUNT]):
            function, arguments, task_count = (launches[WORDS_PER_LAUNCH * i + k] for k in range(3))
            with when(task_count == 1):
                call_function_pointer(function, arguments, as_value(0), self.scratch_address)
                check_time_slice()
            with otherwise():
                published_count = task_count - job[JOB_NEXT_TASK]
                revoked_count = Variable(0)
                queue[FUNCTION_INDEX] = function
                queue[ARGUMENTS_INDEX] = arguments
                queue[TASK_COUNT_INDEX] = task_count
                (queue + COMPLETED_COUNT_INDEX).atomic_store(0)
                (queue + TICKETS_INDEX).atomic_store(published_count)
                with self.claim_tasks() as leader_task_count:
                    check_time_slice()
                    with when(elapsed_slice_count > 0):
                        revoked_count.set(
                            maximum((queue + TICKETS_INDEX).atomic_add(-task_count), 0)
                        )
                with self.spin_wait():
                    break_if(
                        (queue + COMPLETED_COUNT_INDEX).atomic_load()
                        == published_count - revoked_count - leader_task_count
                    )
                job[JOB_NEXT_TASK] = select(revoked_count > 0, task_count - revoked_count, 0)
                break_if(revoked_count > 0)
            job[JOB_NEXT_LAUNCH] = i + 1
            break_if(elapsed_slice_count > 0)
        (queue + BUSY_FLAG_INDEX).atomic_store(0)

    def run_follower(self) -> None:
        queue = self.queue
        with forever():
            with self.spin_wait() as elapsed_ns:
                break_if((queue + TICKETS_INDEX).atomic_load() > 0)
                with when(elapsed_ns >= queue[IDLE_TIMEOUT_INDEX]):
                    with when((queue + BUSY_FLAG_INDEX).atomic_load() == 0):
                        leave()
            with self.claim_tasks() as completed_count:
                pass
            with when(completed_count > 0):
                (queue + COMPLETED_COUNT_INDEX).atomic_add(completed_count)

    @contextmanager
    def claim_tasks(self) -> Iterator[Value]:
        """Claim and run tasks, running the `with` body after every task. Yield the task count."""
        queue = self.queue
        completed_count = Variable(0, i64)
        with forever():
            ticket = (queue + TICKETS_INDEX).atomic_add(-1)
            break_if(ticket <= 0)
            # The leader keeps the launch's queue fields unchanged until this task completes.
            task_index = queue[TASK_COUNT_INDEX] - ticket
            call_function_pointer(
                queue[FUNCTION_INDEX], queue[ARGUMENTS_INDEX], task_index, self.scratch_address
            )
            completed_count += 1
            yield completed_count

    @contextmanager
    def spin_wait(self) -> Iterator[Value]:
        """Repeat the `with` body until it breaks, with backoff: spin, then yield, then sleep."""
        spin_count = Variable(0, i64)
        start_ns = Variable(0, i64)
        elapsed_ns = Variable(0, i64)
        with forever():
            yield elapsed_ns
            get_cpu_target().emit_pause()
            spin_count += 1
            with when((spin_count % 64 == 0) | (elapsed_ns > _SPIN_TIMEOUT_NS)):
                now_ns = self.get_time_ns()
                with when(start_ns == 0):
                    start_ns.set(now_ns)
                elapsed_ns.set(abs(now_ns - start_ns))
            with when(elapsed_ns > _YIELD_TIMEOUT_NS):
                call_function_pointer(self.queue[SLEEP_FUNCTION_INDEX], as_value(50))
            with when((elapsed_ns > _SPIN_TIMEOUT_NS) & (elapsed_ns <= _YIELD_TIMEOUT_NS)):
                call_function_pointer(self.queue[YIELD_FUNCTION_INDEX], as_value(0))

    def get_time_ns(self) -> Value:
        """Return the time from `timespec_get`, which writes to the start of the scratch slice."""
        call_function_pointer(self.queue[CLOCK_FUNCTION_INDEX], self.scratch_address, as_value(1))
        return self.scratch[0] * 1_000_000_000 + self.scratch.cast(i32)[2]
