"""Detection of Python statements that are invalid in a traced block, whose body executes once.

`s += 1.0` on a Python variable and `return` inside `when` emit no IR node, so they are detected by
inspecting the kernel's stack frames. That requires disassembling bytecode, so it is skipped for the
kernels in the `quantlane` package.
"""

import contextlib
import dis
import inspect
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

VARIABLE_HINT = (
    "The Python code of a traced block executes only once: declare a `Variable` before the block, "
    "and update it with `set` or `+=`"
)
BREAK_IF_HINT = (
    "A Python jump takes effect only during tracing: use `break_if`, `leave` or `otherwise`"
)
_TERMINATOR_OPNAMES = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_JUMP_OPCODES = frozenset(dis.hasjrel)


class ControlFlowChecker:
    """Checks the frame that opens a traced block and, for generators, the calling frames."""

    def __init__(self, keyword: str, frame: FrameType | None) -> None:
        self.location = f"`{keyword}`"
        self._is_loop = keyword in ("loop", "forever")
        self._snapshots: list[_FrameSnapshot] = []
        is_with_block = False
        while frame is not None:
            code = frame.f_code
            if frame.f_globals is vars(contextlib):
                is_with_block = code.co_name == "__enter__"
            else:
                self.location = f"the `{keyword}` in {code.co_name}, line {frame.f_lineno},"
                if not frame.f_globals.get("__name__", "").startswith("quantlane."):
                    self._snapshots.append(_FrameSnapshot(frame, is_with_block))
                if not code.co_flags & inspect.CO_GENERATOR:
                    break
                is_with_block = False
            frame = frame.f_back

    def check_block(self) -> None:
        """Raise TypeError for an early exit or a modified live variable. Call after the block."""
        for snapshot in self._snapshots:
            if snapshot.has_early_exit():
                raise TypeError(
                    f"{self.location} exits through `return`, `break` or `continue`. "
                    f"{BREAK_IF_HINT}"
                )
            for name in snapshot.iter_modified_names():
                if snapshot.is_live_after_block(name, self._is_loop):
                    raise TypeError(
                        f"`{name}` is modified inside {self.location} and is read again. "
                        f"{VARIABLE_HINT}"
                    )


class _FrameSnapshot:
    """A stack frame and the values of its local variables at the start of a traced block."""

    def __init__(self, frame: FrameType, is_with_block: bool) -> None:
        self._frame = frame
        self._entry_offset = frame.f_lasti
        self._is_with_block = is_with_block
        self._initial_locals = {
            name: (value, _get_numeric_items(value)) for name, value in frame.f_locals.items()
        }

    def iter_modified_names(self) -> Iterator[str]:
        current_locals = self._frame.f_locals
        for name, (old_value, numeric_items) in self._initial_locals.items():
            new_value = current_locals.get(name, old_value)
            is_unchanged = new_value is old_value or (
                _is_number(old_value) and _is_number(new_value) and old_value == new_value
            )
            if not is_unchanged or any(
                numeric_items.get(key, item) != item
                for key, item in _get_numeric_items(new_value).items()
            ):
                yield name

    def is_live_after_block(self, name: str, is_loop: bool) -> bool:
        """Return whether `name` is live after the block, or in the next loop iteration."""
        analyzer = _analyze_bytecode(self._frame.f_code)
        current_index = analyzer.get_instruction_index(self._frame.f_lasti)
        start_indices = analyzer.get_successors(current_index)
        if is_loop:
            start_indices.append(analyzer.get_instruction_index(self._entry_offset) + 1)
        return any(
            analyzer.find_first_access(name, start_index, current_index) == "LOAD"
            for start_index in start_indices
        )

    def has_early_exit(self) -> bool:
        """Return whether a `with` block exited through `return`, `break` or `continue`.

        After a normal exit, execution resumes at the same line as after a suppressed exception.
        """
        if not self._is_with_block or self._frame.f_lasti == self._entry_offset:
            return False
        analyzer = _analyze_bytecode(self._frame.f_code)
        current_index = analyzer.get_instruction_index(self._frame.f_lasti)
        entry_index = analyzer.get_instruction_index(self._entry_offset)
        handler_index = analyzer.get_handler_index(entry_index + 1)
        current_line = analyzer.get_line_number(current_index)
        next_line = analyzer.find_next_line(current_index, current_line)
        return next_line != analyzer.find_next_line(handler_index, current_line)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _get_numeric_items(container: object) -> dict[Any, Any]:
    items: Iterable[tuple[Any, Any]] = ()
    if type(container) is list:
        items = enumerate(container)
    elif type(container) is dict:
        items = container.items()
    return {key: item for key, item in items if _is_number(item) and item == item}


class _BytecodeAnalyzer:
    """Control-flow queries on a function's bytecode, by instruction index."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        self._bytecode = dis.Bytecode(code)
        self._instructions = list(self._bytecode)
        self._offsets = [instruction.offset for instruction in self._instructions]

    def get_instruction_index(self, offset: int) -> int:
        return bisect_right(self._offsets, offset) - 1

    def get_line_number(self, instruction_index: int) -> int | None:
        return getattr(self._instructions[instruction_index].positions, "lineno", None)

    def get_handler_index(self, instruction_index: int) -> int:
        exception_entries = self._bytecode.exception_entries  # type: ignore[attr-defined]
        offset = self._offsets[instruction_index]
        handler_offset = next(entry.target for entry in exception_entries if entry.end > offset)
        return self.get_instruction_index(handler_offset)

    def get_successors(self, instruction_index: int) -> list[int]:
        instruction = self._instructions[instruction_index]
        jump_targets = []
        if instruction.opcode in _JUMP_OPCODES:
            jump_targets.append(self.get_instruction_index(instruction.argval))
        if instruction.opname.startswith(("JUMP_F", "JUMP_B", *_TERMINATOR_OPNAMES)):
            return jump_targets
        return [instruction_index + 1, *jump_targets]

    def iter_reachable(self, start_index: int, stop_index: int = -1) -> Iterator[int]:
        """Yield the instruction indices reachable from `start_index`, fall-through branch first."""
        worklist = [start_index]
        visited_indices = {stop_index}
        while worklist:
            if (i := worklist.pop()) not in visited_indices:
                visited_indices.add(i)
                yield i
                worklist += reversed(self.get_successors(i))

    def find_next_line(self, start_index: int, current_line: int | None) -> int | None:
        line_numbers = map(self.get_line_number, self.iter_reachable(start_index))
        return next((line for line in line_numbers if line not in (current_line, None)), None)

    def find_first_access(self, name: str, start_index: int, stop_index: int) -> str | None:
        """Return the type of the first access to `name`: "LOAD", "STORE", "DELETE" or None.

        A superinstruction such as STORE_FAST_LOAD_FAST performs two accesses.
        """
        is_closure_variable = name in self._code.co_cellvars + self._code.co_freevars
        opname_suffix = "DEREF" if is_closure_variable else "FAST"
        for i in self.iter_reachable(start_index, stop_index):
            opname = self._instructions[i].opname
            operand_names = self._instructions[i].argval
            if opname_suffix in opname and "CLEAR" not in opname:
                access_types = [
                    token for token in opname.split("_") if token in ("LOAD", "STORE", "DELETE")
                ]
                if not isinstance(operand_names, tuple):
                    operand_names = (operand_names,)
                for access_type, operand_name in zip(access_types, operand_names):
                    if operand_name == name:
                        return access_type
        return None


_analyze_bytecode = lru_cache(256)(_BytecodeAnalyzer)
