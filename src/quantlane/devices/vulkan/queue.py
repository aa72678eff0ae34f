"""Command buffers, pipeline barriers, and an in-order queue with completion tracking."""

from functools import partial
from typing import Any, NamedTuple

from quantlane.devices.vulkan.api import (
    NULL,
    check_result,
    create_object,
    ffi,
    lib,
    register_release,
    vk,
)
from quantlane.devices.vulkan.memory import Region


class _Scope(NamedTuple):
    """One side of a barrier: pipeline stage flags, with their read and write access flags."""

    stages: int
    read_access: int
    write_access: int


_COMPUTE_SCOPE = _Scope(
    lib.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
    lib.VK_ACCESS_SHADER_READ_BIT,
    lib.VK_ACCESS_SHADER_WRITE_BIT,
)
_TRANSFER_SCOPE = _Scope(
    lib.VK_PIPELINE_STAGE_TRANSFER_BIT,
    lib.VK_ACCESS_TRANSFER_READ_BIT,
    lib.VK_ACCESS_TRANSFER_WRITE_BIT,
)
_DEVICE_SCOPE = _Scope._make(
    compute_flags | transfer_flags
    for compute_flags, transfer_flags in zip(_COMPUTE_SCOPE, _TRANSFER_SCOPE)
)
_HOST_SCOPE = _Scope(lib.VK_PIPELINE_STAGE_HOST_BIT, lib.VK_ACCESS_HOST_READ_BIT, 0)
_WAIT_TIMEOUT_NS = 50_000_000  # a wait returns to Python at this interval to handle Ctrl-C
_MAX_PENDING_SUBMISSIONS = 256  # each pending submission keeps its buffers allocated


class _Barrier:
    def __init__(self, source_scope: _Scope, destination_scope: _Scope) -> None:
        self._stages = source_scope.stages, destination_scope.stages
        self._memory_barrier = vk.VkMemoryBarrier(
            srcAccessMask=source_scope.write_access,
            dstAccessMask=destination_scope.read_access | destination_scope.write_access,
        )

    def record(self, command_buffer: "CommandBuffer") -> None:
        barrier_pointer = ffi.addressof(self._memory_barrier)
        lib.vkCmdPipelineBarrier(
            command_buffer.handle, *self._stages, 0, 1, barrier_pointer, 0, NULL, 0, NULL
        )


FULL_BARRIER = _Barrier(_DEVICE_SCOPE, _DEVICE_SCOPE)
COMPUTE_BARRIER = _Barrier(_COMPUTE_SCOPE, _COMPUTE_SCOPE)
HOST_READ_BARRIER = _Barrier(_DEVICE_SCOPE, _HOST_SCOPE)


class CommandBuffer:
    """A command buffer. `keepalive` references the resources that its commands use."""

    def __init__(self, handle: Any, keepalive: object) -> None:
        self.handle = handle
        self.keepalive = keepalive

    def record_copy(
        self, source: Region, source_offset: int, target: Region, target_offset: int, nbytes: int
    ) -> None:
        copy_region = ffi.new(
            "VkBufferCopy*", [source.offset + source_offset, target.offset + target_offset, nbytes]
        )
        lib.vkCmdCopyBuffer(self.handle, source.buffer, target.buffer, 1, copy_region)

    def end_recording(self) -> "CommandBuffer":
        check_result(lib.vkEndCommandBuffer(self.handle))
        return self


class Queue:
    """A queue with sequential submission IDs. A timeline semaphore holds the last completed ID."""

    def __init__(self, device: Any, queue_family_index: int) -> None:
        self._device = device
        self._queue = vk.vkGetDeviceQueue(device, queue_family_index, 0)
        pool_flags = lib.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
        pool_info = vk.VkCommandPoolCreateInfo(
            flags=pool_flags, queueFamilyIndex=queue_family_index
        )
        pool = create_object("CommandPool", device, pool_info)
        self._allocate_info = vk.VkCommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
        # A graph may be resubmitted while its previous replay is still executing.
        self._begin_info = vk.VkCommandBufferBeginInfo(
            flags=lib.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT
        )
        semaphore_type_info = vk.VkSemaphoreTypeCreateInfo(
            semaphoreType=lib.VK_SEMAPHORE_TYPE_TIMELINE
        )
        self._timeline_semaphore = create_object(
            "Semaphore", device, vk.VkSemaphoreCreateInfo(pNext=semaphore_type_info)
        )
        self._semaphores = ffi.new("VkSemaphore[]", [self._timeline_semaphore])
        self._timeline_submit_info = vk.VkTimelineSemaphoreSubmitInfo(pSignalSemaphoreValues=[1])
        self._submit_info = vk.VkSubmitInfo(
            pNext=self._timeline_submit_info, pSignalSemaphores=[self._timeline_semaphore]
        )
        self._free_handles: list[Any] = []
        self._deferred_buffers: list[CommandBuffer] = []
        self._pending_submissions: dict[int, list[CommandBuffer]] = {}
        self._last_submission_id = 0

    def begin_command_buffer(self, keepalive: object) -> CommandBuffer:
        """Begin a command buffer whose first command is a barrier on all earlier submissions."""
        if not self._free_handles:
            handle_pointer = ffi.new("VkCommandBuffer*")
            check_result(
                lib.vkAllocateCommandBuffers(
                    self._device, ffi.addressof(self._allocate_info), handle_pointer
                )
            )
            self._free_handles.append(handle_pointer[0])
        command_buffer = CommandBuffer(self._free_handles.pop(), keepalive)
        register_release(command_buffer, partial(self._free_handles.append, command_buffer.handle))
        check_result(lib.vkResetCommandBuffer(command_buffer.handle, 0))
        check_result(
            lib.vkBeginCommandBuffer(command_buffer.handle, ffi.addressof(self._begin_info))
        )
        FULL_BARRIER.record(command_buffer)
        return command_buffer

    def defer_submission(self, command_buffer: CommandBuffer) -> None:
        """Batch `command_buffer` with the next submission."""
        self._deferred_buffers.append(command_buffer)
        if len(self._deferred_buffers) >= 16:
            self.submit()

    def submit(self, *command_buffers: CommandBuffer) -> int:
        batch = [*self._deferred_buffers, *command_buffers]
        submission_id = self._last_submission_id + 1
        handles = ffi.new("VkCommandBuffer[]", [command_buffer.handle for command_buffer in batch])
        self._submit_info.commandBufferCount = len(batch)
        self._submit_info.pCommandBuffers = handles
        self._timeline_submit_info.pSignalSemaphoreValues[0] = submission_id
        submit_to_queue = lib.vkQueueSubmit
        submit_info = ffi.addressof(self._submit_info)
        # Make no call between these assignments and vkQueueSubmit: KeyboardInterrupt can be raised
        # after any call, which would record a submission that never happened.
        self._pending_submissions[submission_id] = batch
        self._deferred_buffers = []
        self._last_submission_id = submission_id
        check_result(submit_to_queue(self._queue, 1, submit_info, NULL))
        if len(self._pending_submissions) > _MAX_PENDING_SUBMISSIONS:
            self.wait_for_submission(submission_id - _MAX_PENDING_SUBMISSIONS // 2)
        self.release_completed_submissions()
        return submission_id

    def wait_for_submission(self, submission_id: int) -> None:
        """Wait for `submission_id`. This is the only method that does not need the device lock."""
        values = ffi.new("uint64_t*", submission_id)
        fields = lib.VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO, NULL, 0, 1, self._semaphores, values
        wait_info = ffi.new("VkSemaphoreWaitInfo*", fields)
        result = lib.VK_TIMEOUT
        while result == lib.VK_TIMEOUT:
            result = lib.vkWaitSemaphores(self._device, wait_info, _WAIT_TIMEOUT_NS)
        check_result(result)

    def release_completed_submissions(self) -> None:
        completed_id = ffi.new("uint64_t*")
        check_result(
            lib.vkGetSemaphoreCounterValue(self._device, self._timeline_semaphore, completed_id)
        )
        while (
            self._pending_submissions
            and (oldest_id := next(iter(self._pending_submissions))) <= completed_id[0]
        ):
            del self._pending_submissions[oldest_id]
