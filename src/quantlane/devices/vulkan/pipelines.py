"""Creation of compute pipelines from SPIR-V, with an on-disk pipeline cache."""

from typing import Any

from quantlane.devices.cache import load_or_compile
from quantlane.devices.vulkan.adapters import PhysicalDevice
from quantlane.devices.vulkan.api import NULL, check_result, create_object, ffi, lib, vk
from quantlane.lang.gpu.spirv.assembler import assemble


class PipelineBuilder:
    """A builder of pipelines that share one layout: push constants and no descriptor sets."""

    def __init__(self, physical_device: PhysicalDevice, device: Any, push_bytes: int) -> None:
        self._device = device
        self._subgroup_size = physical_device.get_required_subgroup_size()
        properties = physical_device.base_properties
        push_constant_range = vk.VkPushConstantRange(
            stageFlags=lib.VK_SHADER_STAGE_COMPUTE_BIT, size=push_bytes
        )
        create_info = vk.VkPipelineLayoutCreateInfo(pPushConstantRanges=[push_constant_range])
        self.layout = create_object("PipelineLayout", device, create_info)
        driver_identity = (
            properties.vendorID,
            properties.deviceID,
            properties.driverVersion,
            *properties.pipelineCacheUUID,
        )
        self._driver_key = f"{driver_identity} {self._subgroup_size}"

    def build_pipeline(self, source: str, entry_name: str) -> Any:
        code = assemble(source)
        build_results = []

        def build_cache_data() -> bytes:
            build_results.append(self._create_pipeline(code, entry_name, b""))
            return build_results[0][1]

        cache_data = load_or_compile(f"{self._driver_key}\n{source}", build_cache_data)
        if not build_results:
            build_results.append(self._create_pipeline(code, entry_name, cache_data))
        return build_results[0][0]

    def _create_pipeline(
        self, code: bytes, entry_name: str, cache_data: bytes
    ) -> tuple[Any, bytes]:
        """Return a new pipeline, and the serialized VkPipelineCache of only that pipeline."""
        device = self._device
        pipeline = ffi.new("VkPipeline*")
        cache_size = ffi.new("size_t*")
        cache_info = vk.VkPipelineCacheCreateInfo(
            initialDataSize=len(cache_data), pInitialData=ffi.from_buffer(cache_data)
        )
        cache = create_object("PipelineCache", device, cache_info)
        module_info = vk.VkShaderModuleCreateInfo(codeSize=len(code), pCode=code)
        module = create_object("ShaderModule", device, module_info)
        subgroup_size_info = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(
            requiredSubgroupSize=self._subgroup_size
        )
        stage_info = vk.VkPipelineShaderStageCreateInfo(
            pNext=subgroup_size_info if self._subgroup_size else None,
            stage=lib.VK_SHADER_STAGE_COMPUTE_BIT,
            module=module,
            pName=entry_name,
        )
        create_info = vk.VkComputePipelineCreateInfo(stage=stage_info, layout=self.layout)
        try:
            check_result(
                lib.vkCreateComputePipelines(
                    device, cache, 1, ffi.addressof(create_info), NULL, pipeline
                )
            )
            check_result(lib.vkGetPipelineCacheData(device, cache, cache_size, NULL))
            data = bytearray(cache_size[0])
            check_result(
                lib.vkGetPipelineCacheData(device, cache, cache_size, ffi.from_buffer(data))
            )
        finally:
            lib.vkDestroyShaderModule(device, module, NULL)
            lib.vkDestroyPipelineCache(device, cache, NULL)
        return pipeline[0], bytes(data[: cache_size[0]])
