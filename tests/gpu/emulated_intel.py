"""Runs Intel GPU kernels on any OpenCL device, with built-ins emulated per the Khronos specs.

The emulation cannot exchange values between threads without a barrier. Each thread therefore loads
the left operand's fragments of all lanes in its subgroup, using the kernel's own load function.
"""

from dataclasses import dataclass
from types import SimpleNamespace

import pyopencl as cl

from quantlane.devices.gpu import GpuLimits
from quantlane.devices.opencl import OpenClDevice, detect_target
from quantlane.lang.gpu.intel import IntelOpenCl
from quantlane.lang.gpu.targets import OpenCl
from quantlane.lang.primitives import Target

XE_EXTENSIONS = (
    "cl_khr_fp16 cl_intel_subgroups cl_intel_required_subgroup_size cl_khr_integer_dot_product"
)
XMX_EXTENSIONS = {8: f"{XE_EXTENSIONS} cl_intel_subgroup_matrix_multiply_accumulate"}
XMX_EXTENSIONS[16] = f"{XMX_EXTENSIONS[8]} cl_intel_subgroup_2d_block_io"

BUILT_INS = """
#define OVERLOADED __attribute__((overloadable))
float2 unpack_half2(uint bits) { return vload_half2(0, (const half*)&bits); }
uint OVERLOADED to_bits(float2 x) { uint bits; vstore_half2_rte(x, 0, (half*)&bits); return bits; }
uint OVERLOADED to_bits(float x) { return as_uint(x); }
uint OVERLOADED to_bits(int x) { return x; }
uint OVERLOADED to_bits(uint x) { return x; }
#undef as_uint
#undef as_half2
#undef convert_half2_rte
#define as_uint to_bits
#define as_half2 unpack_half2
#define convert_half2_rte(x) (x)

int dot_4x8packed_ss_int(uint a, uint b) {
  int4 products = convert_int4(as_char4(a)) * convert_int4(as_char4(b));
  return products.x + products.y + products.z + products.w;
}

#define get_sub_group_local_id() (get_local_id(0) % LANES)
#define load_left gather_left
typedef struct { ushort rows[8][16]; } Left;
SHARE8 share_of_left(__local char*, int, int);
"""
MATRIX_MAD_SOURCE = """
__attribute__((noinline)) Left gather_left(__local char* start, int pitch) {
  Left left;
  for (int lane = 0; lane < LANES; lane++) {
    union { SHARE8 vector; SHARE rows[8]; } fragment = {share_of_left(start, pitch, lane)};
    for (int m = 0; m < 8; m++)
      for (int i = 0; i < 16 / LANES; i++)
        left.rows[m][lane * 16 / LANES + i] = fragment.rows[m] >> 16 * i;
  }
  return left;
}
__attribute__((noinline))
float8 intel_sub_group_f16_f16_matrix_mad_k16(Left a, int8 b, float8 acc) {
  union { float8 vector; float rows[8]; } sums = {acc};
  for (int m = 0; m < 8; m++)
    for (int k = 0; k < 16; k++)
      sums.rows[m] += vload_half(k, (const half*)a.rows[m]) * vload_half(k, (const half*)&b);
  return sums.vector;
}
"""


def create_intel_gpu(extensions, vector_engine_count=128):
    """Return a stub with the attributes of a `pyopencl.Device` for an Intel GPU."""
    return SimpleNamespace(
        type=cl.device_type.GPU,
        extensions=extensions,
        max_compute_units=vector_engine_count,
        local_mem_size=64 << 10,
        max_work_group_size=1024,
        max_work_item_sizes=[1024] * 3,
    )


@dataclass(frozen=True)
class EmulatedTarget(IntelOpenCl):
    built_ins: str = ""
    reduce_workgroup = Target.reduce_workgroup

    def _shuffle_in_subgroup(self, x, mask):
        return OpenCl().shuffle_xor(x, mask)  # emulated with shared memory

    def source(self, program):
        source = super().source(program).replace("#pragma OPENCL", "//")
        source = source.replace(f", intel_reqd_sub_group_size({self.subgroup})", "")
        prelude = BUILT_INS + self.built_ins * ("share_of_left" in source)
        fragment_type = "int" if self.subgroup == 8 else "short"
        return prelude.replace("SHARE", fragment_type).replace("LANES", str(self.subgroup)) + source


class EmulatedIntel(OpenClDevice):
    def __init__(self, host, subgroup, mad_source=MATRIX_MAD_SOURCE, *, portable=False):
        super().__init__(host.name, host._adapter, GpuLimits(portable=True))
        self._constructor_args = (host, subgroup, mad_source)
        self.needs_self_test = not portable
        if not portable:
            native_target = detect_target(
                create_intel_gpu(XMX_EXTENSIONS[subgroup], 16), GpuLimits()
            )
            self.target = EmulatedTarget(**{**vars(native_target), "built_ins": mad_source})

    def clone(self, *, portable=False):
        cloned_device = EmulatedIntel(*self._constructor_args, portable=portable)
        cloned_device.needs_self_test = False
        return cloned_device
