"""The SPIR-V backend for Vulkan 1.3: it renders Khronos's assembly syntax, and assembles it."""
