"""The `quantlane` command and its subcommands."""

import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from quantlane.cli import bench, cache, convert, devices, inspect, quality, run, serve
from quantlane.cli.options import expand_flag_groups
from quantlane.cli.terminal import (
    configure_streams,
    flush_or_discard_stdout,
    is_broken_pipe,
    print_diagnostic,
)
from quantlane.errors import ContextFullError, QuantlaneError

app = typer.Typer(
    help="Run GGUF language models on generated CPU and GPU kernels.",
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    run.run,
    serve.serve,
    convert.convert,
    quality.imatrix,
    quality.perplexity,
    inspect.inspect,
    bench.bench,
    devices.devices,
    cache.cache,
):
    app.command()(expand_flag_groups(command))

# typer either depends on click or vendors it, and exports `BadParameter` but not its base class
# `UsageError`.
_UsageError = typer.BadParameter.__base__ or typer.BadParameter


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"quantlane {version('quantlane')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command line and exit. Expected errors print one line to standard error."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    configure_streams()
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print_diagnostic(message, "warning")
        exit_code = _run_command(arguments)
    flush_or_discard_stdout()
    sys.exit(exit_code)


def _run_command(arguments: list[str]) -> int:
    try:
        command = typer.main.get_command(app)
        exit_code = command.main(
            bench.expand_batch_arguments(arguments), "quantlane", standalone_mode=False
        )
        sys.stdout.flush()
        return int(exit_code or 0)
    except _UsageError as error:  # type: ignore[misc]
        print_diagnostic(f"{error.format_message()} (see --help)")
        return 2
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except ContextFullError as error:
        print_diagnostic(f"{error} (--context)")
    except OSError as error:
        if not is_broken_pipe(error):
            print_diagnostic(f"{error.filename}: {error.strerror}" if error.filename else error)
    except (QuantlaneError, ValueError) as error:
        print_diagnostic(error)
    except MemoryError:
        print_diagnostic("out of memory")
    return 1
