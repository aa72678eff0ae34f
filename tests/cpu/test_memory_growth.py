"""Memory use, kernel count and JIT linking in long-running processes."""

import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_and_kernel_count_are_stable_over_10000_calls(python):
    python.run("""
        cpu = get_device("cpu")
        rng = np.random.default_rng(0)
        experts = ql.quantize(values.reshape(8, 256, 256)[:, :32], "Q4_0")

        def run_operations(token_count, row_count, column_count):
            x = values[:token_count]
            w = ql.quantize(values[:row_count, :column_count], "Q4_0")
            ql.linear(x[:, :column_count].copy(), w)
            ql.expert_linear(x, experts, rng.integers(0, 8, (token_count, 2), np.int32))
            ql.argmax(x)

        def measure_after_calls(call_count):
            shapes = rng.integers([1, 2, 1], [300, 99, 9], (call_count // 4, 3))
            for token_count, row_count, block_count in shapes:
                run_operations(token_count, row_count, 32 * block_count)
            with open("/proc/self/statm") as statm:
                return int(statm.read().split()[1]) * os.sysconf("SC_PAGESIZE"), len(cpu.kernels)

        for token_count in range(1, 40):
            run_operations(token_count, 9, 32)
        initial_bytes, initial_kernel_count = measure_after_calls(2000)
        final_bytes, final_kernel_count = measure_after_calls(10_000)
        assert final_bytes - initial_bytes < 8 << 20, (initial_bytes, final_bytes)
        assert final_kernel_count == initial_kernel_count < 30, final_kernel_count
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="reserves address space")
def test_jit_links_constant_tables_in_fragmented_address_space(python):
    python.run("""
        import ctypes, mmap

        jit = get_device("cpu").jit
        mappings = []
        words = ", ".join(f"i32 {i}" for i in range(2048))
        source = f"@t = private constant [2048 x i32] [{words}] define ptr @f() {{ ret ptr @t }}"
        gap_fillers = [mmap.mmap(-1, 4096) for _ in range(5000)]
        # Leave one-page gaps 3 GiB apart. The code fits in a gap, but its two-page table does not.
        for _ in range(300):
            mappings += mmap.mmap(-1, 4096), mmap.mmap(-1, 3 << 30, prot=0)
        for small_mapping in mappings[::2]:
            small_mapping.close()
        for _ in range(20):
            address = jit.load_function("f", source)
            table = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_int32))(address)()
            assert table[100] == 100
    """)
