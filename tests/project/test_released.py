"""Programs that follow the manual of commit 9c58069 keep working.

`released/` holds that manual's signatures, the flags of all commands, and its examples, which
test_manual.py runs. It holds no internal names.
"""

import ast
import inspect
import pkgutil
from pathlib import Path

import pytest
import typer
from numpy_models import write_random_model

import quantlane as ql
from quantlane.cli import app

RELEASED_DIRECTORY = Path(__file__).parent / "released"
TOKEN_IDS = list(range(3, 40))


def read_lines(name):
    return (RELEASED_DIRECTORY / name).read_text("utf-8").splitlines()


@pytest.mark.parametrize(
    "line", read_lines("signatures.txt"), ids=lambda line: line.partition("(")[0]
)
def test_released_signature_is_compatible(line):
    name, parenthesis, parameter_text = line.partition("(")
    if name.startswith("quantlane.torch"):
        pytest.importorskip("torch")
    if name.startswith("quantlane.devices.cuda"):
        pytest.importorskip("cuda")
    if name.startswith("quantlane.server"):
        pytest.importorskip("fastapi")
    current_object = pkgutil.resolve_name(name)
    if not parenthesis:
        return
    released_arguments = ast.parse(f"def f({parameter_text}: ...").body[0].args
    current_signature = inspect.signature(current_object)
    positional = [a.arg for a in released_arguments.args]
    keywords = [a.arg for a in released_arguments.kwonlyargs]
    required_parameters = positional[: len(positional) - len(released_arguments.defaults)]
    required_parameters += [
        name for name, default in zip(keywords, released_arguments.kw_defaults) if default is None
    ]
    current_signature.bind(**dict.fromkeys(required_parameters))
    assert list(current_signature.parameters)[: len(positional)] == positional
    current_signature.bind(*positional, **dict.fromkeys(keywords))
    defaults = [
        *zip(positional[::-1], released_arguments.defaults[::-1]),
        *zip(keywords, released_arguments.kw_defaults),
    ]
    for name, default in defaults:
        # A parameter that is missing from the current signature is accepted by `**options`.
        if default and name in current_signature.parameters:
            assert repr(current_signature.parameters[name].default) == ast.unparse(default), name


def test_released_model_options_and_attributes_are_supported(tmp_path):
    model = ql.load_model(write_random_model(tmp_path / "model.gguf", "qwen35"), "cpu")
    assert (model.context, model.vocabulary_size, str(model.device)) == (512, 96, "cpu")
    assert model.metadata["general.architecture"] == "qwen35"
    greedy_ids = list(model.generate_ids(TOKEN_IDS, 4))
    progress_calls = []
    assert (
        greedy_ids
        == model.logits(TOKEN_IDS + greedy_ids)[len(TOKEN_IDS) - 1 : -1].argmax(-1).tolist()
    )

    model.reset()
    generation = model.generate_ids(
        TOKEN_IDS,
        4,
        temperature=1.0,
        top_k=1,
        top_p=0.9,
        min_p=0.1,
        seed=1,
        stop_ids=greedy_ids[2:3],
        checkpoint=5,
        progress=lambda computed_count, total_count: progress_calls.append(
            (computed_count, total_count)
        ),
    )
    assert list(generation) == greedy_ids[: greedy_ids.index(greedy_ids[2])]
    assert progress_calls[-1] == (len(TOKEN_IDS), len(TOKEN_IDS))
    usage = generation.result().usage
    assert usage.prompt_tokens == len(TOKEN_IDS)
    assert usage.prompt_speed > 0 and usage.generation_speed >= 0
    generation.close()


@pytest.mark.parametrize("line", read_lines("flags.txt"))
def test_released_flag_default_is_unchanged(line):
    command, flag_names, _, default = line.split(" ", 3)
    parameters = typer.main.get_command(app).commands[command].params
    flags = set(flag_names.split("/"))
    [parameter] = [
        candidate
        for candidate in parameters
        if flags <= {*candidate.opts, *candidate.secondary_opts}
    ]
    assert repr(parameter.default) == default
