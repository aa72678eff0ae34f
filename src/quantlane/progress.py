"""Progress bars on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from quantlane.process import lazy_import


def create_progress_bar(
    label: str, *extra_columns: str, show_counts: bool = False, **options: Any
) -> Any:
    """Create a `rich.progress.Progress` that shows a percentage, or "m/n" if `show_counts`."""
    rich = lazy_import("rich.progress")  # slow to import
    console = lazy_import("rich.console").Console(stderr=True)
    progress_column = rich.MofNCompleteColumn() if show_counts else rich.TaskProgressColumn()
    columns = label, rich.BarColumn(), progress_column, rich.TimeRemainingColumn()
    return rich.Progress(
        *columns, *extra_columns, console=console, redirect_stdout=False, **options
    )


@contextmanager
def show_progress_bar(
    label: str, total: int, is_enabled: bool, **options: Any
) -> Iterator[Callable[[int], None]]:
    """Show a progress bar, and yield a function that advances it by an increment."""
    if not is_enabled:
        yield lambda increment: None
        return
    with create_progress_bar(label, **options) as bar:
        task_id = bar.add_task("", total=total)
        yield lambda increment: bar.advance(task_id, increment)
