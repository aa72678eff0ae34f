"""Vulkan device enumeration, capability queries and logical device creation."""

from functools import cache
from typing import Any

from quantlane.devices.gpu import Adapter
from quantlane.devices.vulkan.api import NULL, check_result, create_object, ffi, lib, vk
from quantlane.errors import DeviceError
from quantlane.lang.gpu.matrices import MatrixShape
from quantlane.lang.gpu.spirv.target import Vulkan

_API_VERSION = vk.VK_MAKE_VERSION(1, 3, 0)
_MATRIX_EXTENSION = "VK_KHR_cooperative_matrix"
_BUDGET_EXTENSION = "VK_EXT_memory_budget"
_PORTABILITY_EXTENSION = "VK_KHR_portability_subset"  # must be enabled if it is supported
# Required device features, keyed by the name of their feature struct.
_REQUIRED_FEATURES = {
    "": ["shaderInt64"],
    "Vulkan11": ["storageBuffer16BitAccess"],
    "Vulkan12": [
        "bufferDeviceAddress",
        "storageBuffer8BitAccess",
        "timelineSemaphore",
        "vulkanMemoryModel",
    ],
    "Vulkan13": ["subgroupSizeControl", "computeFullSubgroups", "shaderIntegerDotProduct"],
}
# Fallbacks for drivers that do not report a multiprocessor count. Overestimating the count
# has little effect on performance.
_DEFAULT_CORE_COUNTS = {
    lib.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: 64,
    lib.VK_PHYSICAL_DEVICE_TYPE_CPU: 2,
}


@cache
def _get_instance() -> Any:
    """Return the VkInstance. The macOS loader lists drivers only with portability enumeration."""
    available_extensions = [
        extension.extensionName for extension in vk.vkEnumerateInstanceExtensionProperties(None)
    ]
    portability_extensions = [
        name for name in available_extensions if name == "VK_KHR_portability_enumeration"
    ]
    create_info = vk.VkInstanceCreateInfo(
        flags=lib.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portability_extensions else 0,
        pApplicationInfo=vk.VkApplicationInfo(pEngineName="quantlane", apiVersion=_API_VERSION),
        ppEnabledExtensionNames=portability_extensions,
    )
    return create_object("Instance", create_info)


def find_adapters() -> list[Adapter]:
    device_count = ffi.new("uint32_t*", 64)
    handles = ffi.new("VkPhysicalDevice[64]")
    lib.vkEnumeratePhysicalDevices(_get_instance(), device_count, handles)
    devices = [PhysicalDevice(handle) for handle in handles[0 : device_count[0]] if handle]
    supported_devices = [device for device in devices if not device.describe_missing_features()]
    if not supported_devices:
        reasons = "".join(
            f"{device.name} lacks {device.describe_missing_features()}; " for device in devices
        )
        raise DeviceError(f"no GPU with Vulkan 1.3 was found: {reasons}update the GPU driver")
    supported_devices.sort(
        key=lambda device: (device.is_software, not device.is_discrete, -device.get_core_count())
    )
    return [
        Adapter(device.name, device.is_software, device, device.describe_matrix_engine())
        for device in supported_devices
    ]


class PhysicalDevice:
    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.base_properties = vk.vkGetPhysicalDeviceProperties(handle)
        self.name: str = self.base_properties.deviceName
        self.is_software = self.base_properties.deviceType == lib.VK_PHYSICAL_DEVICE_TYPE_CPU
        self.is_discrete = (
            self.base_properties.deviceType == lib.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU
        )
        available_extensions = vk.vkEnumerateDeviceExtensionProperties(handle, None)
        self._extensions = {extension.extensionName for extension in available_extensions}

    def get_properties(self, struct_name: str, vendor_suffix: str = "") -> Any:
        properties = getattr(vk, f"VkPhysicalDevice{struct_name}Properties{vendor_suffix}")()
        root_struct = vk.VkPhysicalDeviceProperties2(pNext=properties)
        lib.vkGetPhysicalDeviceProperties2(self.handle, ffi.addressof(root_struct))
        return properties

    def _has_feature(self, struct_name: str, feature: str, vendor_suffix: str = "") -> bool:
        features = getattr(vk, f"VkPhysicalDevice{struct_name}Features{vendor_suffix}")()
        root_struct = vk.VkPhysicalDeviceFeatures2(pNext=features if struct_name else None)
        lib.vkGetPhysicalDeviceFeatures2(self.handle, ffi.addressof(root_struct))
        return bool(getattr(features if struct_name else root_struct.features, feature))

    def _has_cooperative_matrices(self) -> bool:
        return _MATRIX_EXTENSION in self._extensions and self._has_feature(
            "CooperativeMatrix", "cooperativeMatrix", "KHR"
        )

    def describe_missing_features(self) -> str:
        if self.base_properties.apiVersion < _API_VERSION:
            return "API version 1.3"
        required_features = [
            (struct_name, feature_name)
            for struct_name, feature_names in _REQUIRED_FEATURES.items()
            for feature_name in feature_names
        ]
        return ", ".join(
            feature_name
            for struct_name, feature_name in required_features
            if not self._has_feature(struct_name, feature_name)
        )

    def get_core_count(self) -> int:
        if "VK_NV_shader_sm_builtins" in self._extensions:
            return int(self.get_properties("ShaderSMBuiltins", "NV").shaderSMCount)
        if "VK_AMD_shader_core_properties2" in self._extensions:
            return int(self.get_properties("ShaderCore", "2AMD").activeComputeUnitCount)
        return _DEFAULT_CORE_COUNTS.get(self.base_properties.deviceType, 16)

    def get_required_subgroup_size(self) -> int:
        """Return the subgroup size that pipelines request, or 0 if it is not configurable."""
        properties = self.get_properties("Vulkan13")
        if not properties.requiredSubgroupSizeStages & lib.VK_SHADER_STAGE_COMPUTE_BIT:
            return 0
        return int(min(max(properties.minSubgroupSize, 16), properties.maxSubgroupSize))

    def list_matrix_shapes(self) -> tuple[MatrixShape, ...]:
        """Return the cooperative matrix shapes for f16 inputs and f32 results, largest first."""
        properties = self.get_properties("Vulkan13")
        has_fixed_subgroup_size = (
            self.get_required_subgroup_size()
            or properties.minSubgroupSize == properties.maxSubgroupSize
        )
        if not (
            self._has_cooperative_matrices()
            and self._has_feature("Vulkan12", "shaderFloat16")
            and has_fixed_subgroup_size
        ):
            return ()
        if self._has_unusable_matrices():
            return ()
        function_name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        query_properties = ffi.cast(
            f"PFN_{function_name}",
            lib.vkGetInstanceProcAddr(_get_instance(), function_name.encode()),
        )
        check_result(query_properties(self.handle, property_count := ffi.new("uint32_t*"), NULL))
        empty_struct = {"sType": lib.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR}
        matrix_properties = ffi.new(
            "VkCooperativeMatrixPropertiesKHR[]", [empty_struct] * property_count[0]
        )
        check_result(query_properties(self.handle, property_count, matrix_properties))
        float16_type = lib.VK_COMPONENT_TYPE_FLOAT16_KHR
        float32_type = lib.VK_COMPONENT_TYPE_FLOAT32_KHR
        required_types = (
            float16_type,
            float16_type,
            float32_type,
            float32_type,
            lib.VK_SCOPE_SUBGROUP_KHR,
        )
        shapes = {
            MatrixShape(entry.MSize, entry.NSize, entry.KSize)
            for entry in matrix_properties
            if (entry.AType, entry.BType, entry.CType, entry.ResultType, entry.scope)
            == required_types
        }
        return tuple(sorted(shapes, reverse=True))

    def describe_matrix_engine(self) -> str:
        return "".join(f"cooperative {shape}" for shape in self.list_matrix_shapes()[:1])

    def _has_unusable_matrices(self) -> bool:
        driver_id = self.get_properties("Vulkan12").driverID
        properties = self.get_properties("Vulkan13")
        # llvmpipe crashes on cooperative matrix multiplies unless the subgroup size is 8.
        if driver_id == lib.VK_DRIVER_ID_MESA_LLVMPIPE:
            return bool(properties.maxSubgroupSize != 8)
        # AMD's drivers report cooperative matrices on all GPUs, but the hardware exists only from
        # RDNA3, which also introduced accelerated mixed-signedness dot products.
        amd_driver_ids = lib.VK_DRIVER_ID_AMD_PROPRIETARY, lib.VK_DRIVER_ID_AMD_OPEN_SOURCE
        is_rdna3_or_newer = properties.integerDotProduct4x8BitPackedMixedSignednessAccelerated
        return driver_id in amd_driver_ids and not is_rdna3_or_newer

    def detect_target(self) -> Vulkan:
        limits = self.base_properties.limits
        vulkan11_properties = self.get_properties("Vulkan11")
        vulkan12_properties = self.get_properties("Vulkan12")
        vulkan13_properties = self.get_properties("Vulkan13")
        subgroup_size = self.get_required_subgroup_size() or vulkan13_properties.minSubgroupSize
        supports_shuffle = (
            vulkan11_properties.subgroupSupportedOperations & lib.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
        )
        thread_limits = [limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]]
        if self.get_required_subgroup_size():
            thread_limits.append(subgroup_size * vulkan13_properties.maxComputeWorkgroupSubgroups)
        float_modes = (
            ("SignedZeroInfNanPreserve", 32),
            ("RoundingModeRTE", 16),
            ("DenormPreserve", 16),
        )
        return Vulkan(
            shared_bytes=limits.maxComputeSharedMemorySize,
            max_threads=min(thread_limits),
            subgroup=subgroup_size if supports_shuffle else 0,
            cores=self.get_core_count(),
            # On a software GPU, dot4 is as fast as float arithmetic and compiles faster.
            has_dot4=bool(
                vulkan13_properties.integerDotProduct4x8BitPackedSignedAccelerated
                or self.is_software
            ),
            matrix_shapes=self.list_matrix_shapes() if supports_shuffle else (),
            max_push_constant_bytes=min(limits.maxPushConstantsSize, 256),
            has_fp16_arithmetic=self._has_feature("Vulkan12", "shaderFloat16")
            and bool(vulkan12_properties.shaderRoundingModeRTEFloat16),
            float_modes=tuple(
                mode
                for mode in float_modes
                if getattr(vulkan12_properties, "shader{}Float{}".format(*mode))
            ),
        )

    def get_heap_budget(self, heap_index: int) -> int | None:
        """Return the bytes of the heap available to this process, or None if not reported."""
        if _BUDGET_EXTENSION not in self._extensions:
            return None
        budget_properties = vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
        root_struct = vk.VkPhysicalDeviceMemoryProperties2(pNext=budget_properties)
        lib.vkGetPhysicalDeviceMemoryProperties2(self.handle, ffi.addressof(root_struct))
        return int(
            budget_properties.heapBudget[heap_index] - budget_properties.heapUsage[heap_index]
        )

    def create_logical_device(self) -> tuple[Any, int]:
        """Create a logical device with one compute queue. Return (device, queue family index)."""
        queue_families = vk.vkGetPhysicalDeviceQueueFamilyProperties(self.handle)
        queue_family_index = next(
            i
            for i, queue_family in enumerate(queue_families)
            if queue_family.queueFlags & lib.VK_QUEUE_COMPUTE_BIT
        )
        extensions = sorted({_BUDGET_EXTENSION, _PORTABILITY_EXTENSION} & self._extensions)
        feature_chain = None
        if self._has_cooperative_matrices():
            extensions.append(_MATRIX_EXTENSION)
            feature_chain = vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR(cooperativeMatrix=1)
        for struct_name in filter(None, _REQUIRED_FEATURES):
            enabled_features = dict.fromkeys(_REQUIRED_FEATURES[struct_name], True)
            if struct_name == "Vulkan12":
                enabled_features["shaderFloat16"] = self._has_feature(struct_name, "shaderFloat16")
            feature_chain = getattr(vk, f"VkPhysicalDevice{struct_name}Features")(
                pNext=feature_chain, **enabled_features
            )
        queue_info = vk.VkDeviceQueueCreateInfo(
            queueFamilyIndex=queue_family_index, pQueuePriorities=[1.0]
        )
        create_info = vk.VkDeviceCreateInfo(
            pNext=feature_chain,
            pQueueCreateInfos=[queue_info],
            ppEnabledExtensionNames=extensions,
            pEnabledFeatures=vk.VkPhysicalDeviceFeatures(
                **dict.fromkeys(_REQUIRED_FEATURES[""], 1)
            ),
        )
        return create_object("Device", self.handle, create_info), queue_family_index
