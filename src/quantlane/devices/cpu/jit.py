"""JIT compilation and loading of LLVM IR."""

import sys

import llvmlite
import llvmlite.binding as llvm

from quantlane.devices.cache import load_or_compile
from quantlane.devices.cpu.host import Processor

# Windows commits the stack one page at a time, so a function with a large frame (`rax` bytes)
# calls this probe to touch the pages in order. It may clobber only r10 and r11.
_STACK_PROBE = r"""
module asm ".text; __chkstk: movq %rsp, %r10; movq %rsp, %r11; subq %rax, %r11"
module asm "1: subq $4096, %r10; testb %al, (%r10); cmpq %r11, %r10; ja 1b; retq"
"""


class Jit:
    def __init__(self, processor: Processor, triple: str = "") -> None:
        """Create a compiler. A non-host `triple` allows cross-compilation, but not loading."""
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        llvm.initialize_native_asmparser()
        triple = triple or llvm.get_process_triple()
        # RuntimeDyld maps code and constants separately, and aborts if large mappings put them
        # out of relocation range. JITLink allocates them together. x86-64 Windows uses the large
        # code model instead. On Arm Windows, LLVM aborts with the large code model
        # if a stack frame is large.
        is_win64 = triple.startswith("x86_64-pc-windows")
        code_model = "large" if is_win64 else "small"
        self._runtime_source = _STACK_PROBE if is_win64 else ""
        self._target_machine = llvm.Target.from_triple(triple).create_target_machine(
            processor.model, processor.features, opt=3, reloc="pic", codemodel=code_model
        )
        self._compiler_id = (
            f"{llvmlite.__version__} {triple} {processor.model} {processor.features}"
        )
        self._linker = llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")
        self._libraries: list[llvm.ResourceTracker] = []

    def load_function(self, name: str, source: str) -> int:
        binary = load_or_compile(f"{self._compiler_id}\n{source}", lambda: self.compile(source))
        builder = llvm.JITLibraryBuilder().add_object_img(binary).add_current_process()
        library = builder.export_symbol(name).link(self._linker, f"kernel{len(self._libraries)}")
        # Never unload the code: workers may still be executing it at interpreter exit.
        self._libraries.append(library)
        address: int = library[name]
        library.detach()
        return address

    def emit_assembly(self, source: str) -> str:
        return str(self._target_machine.emit_assembly(self._optimize_module(source)))

    def compile(self, source: str) -> bytes:
        return bytes(self._target_machine.emit_object(self._optimize_module(source)))

    def _optimize_module(self, source: str) -> llvm.ModuleRef:
        """Run SROA and InstCombine only, because kernels are already vectorized and unrolled."""
        module = llvm.parse_assembly(source + self._runtime_source)
        module.triple = self._target_machine.triple
        module.data_layout = str(self._target_machine.target_data)
        module.verify()
        pass_manager = llvm.create_new_module_pass_manager()
        pass_manager.add_sroa_pass()
        pass_manager.add_instruction_combine_pass()
        options = llvm.create_pipeline_tuning_options(0)
        pass_manager.run(module, llvm.create_pass_builder(self._target_machine, options))
        return module
