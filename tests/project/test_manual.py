"""The examples of the README and the manual run, and their links resolve.

A page's `python` blocks run in order, in a directory with a tiny model at each path in
MODEL_PATHS. Signatures and fragments are marked `py` instead.
If a page starts with commands, those run too. The flags of all other commands are checked.
The examples of the released manual, in `released/`, must keep running unchanged.
"""

import io
import re
import shlex
import shutil
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import typer
from edited_models import EditedModel
from tiny_encoders import get_tiny_encoder
from tiny_models import get_tiny_model

import quantlane as ql
from quantlane import cli
from quantlane.formats.definition import FORMATS
from quantlane.models.families import FAMILIES, MODEL_TYPES

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
RELEASED_PAGES = {
    f"released/{path.name}": path for path in sorted(ROOT.glob("tests/project/released/*.md"))
}
SMALL_MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_PATHS = [
    "model.gguf",
    f"{SMALL_MODEL_ID}/model.gguf",
    "ibm-granite/granite-3.1-1b-a400m-instruct/model.gguf",
]
ENCODERS = {
    "sentence-transformers/all-MiniLM-L6-v2": "bert",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "bert-reranker",
}
OPTIONAL_MODULES = {"cuda", "diffusers", "fastapi", "openai", "peft", "torch", "transformers"}


def extract_examples(page):
    """Return the `python` blocks, padded so that tracebacks show the page's line numbers."""
    text = page.read_text("utf-8")
    blocks = re.finditer(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


def write_models(directory):
    """Write models with uniform logits and token 0 as EOS, so that generation terminates."""
    model = EditedModel(get_tiny_model("llama3-rope").to_gguf("Q8_0"))
    model.metadata["tokenizer.ggml.eos_token_id"] = 0
    model.tensors["output_norm.weight"] = np.zeros_like(model.tensors["output_norm.weight"])
    for name in MODEL_PATHS:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        model.write(directory / name)


def patch_openai_client():
    """Return a patch that connects the OpenAI client to an in-process app, without a socket."""
    import openai
    from fastapi.testclient import TestClient

    from quantlane.server import create_app

    client = TestClient(create_app({"small": ql.load_model(SMALL_MODEL_ID)}))
    return mock.patch("openai.OpenAI", partial(openai.OpenAI, http_client=client))


@pytest.mark.parametrize(
    "name", [name for name, page in (PAGES | RELEASED_PAGES).items() if extract_examples(page)]
)
def test_documentation_examples_run_without_errors(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (PAGES | RELEASED_PAGES)[name]
    variables = {}
    with ExitStack() as stack:
        for table in FORMATS, FAMILIES, MODEL_TYPES:
            stack.enter_context(mock.patch.dict(table))
        for source in extract_examples(page):
            if (
                re.search(r"\.gguf|-Instruct|-instruct", source)
                and not Path(MODEL_PATHS[0]).exists()
            ):
                write_models(tmp_path)
            for encoder in filter(source.__contains__, ENCODERS):
                shutil.copytree(
                    get_tiny_encoder(ENCODERS[encoder]).directory, encoder, dirs_exist_ok=True
                )
            try:
                if "OpenAI(" in source and "TestClient" not in source:
                    stack.enter_context(patch_openai_client())
                exec(compile(source, page, "exec"), variables)
            except ModuleNotFoundError as error:
                if error.name not in OPTIONAL_MODULES:
                    raise
                pytest.skip(f"an example needs {error.name}")


def extract_commands(text):
    lines = re.findall(r"^quantlane (.*)$", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def extract_first_block(page):
    """Return the language and the text of the page's first code block."""
    return re.search(r"(?ms)^```(\w*)\n(.*?)^```$", page.read_text("utf-8")).groups()


@pytest.mark.parametrize(
    "name", [name for name in PAGES if not re.search("CHANGELOG|CONTRIB|perf", name)]
)
def test_page_starts_with_runnable_example(name, tmp_path, monkeypatch):
    language, text = extract_first_block(PAGES[name])
    assert language == "python" or extract_commands(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))
    for arguments in extract_commands(text):
        # `serve` and interactive `run` never exit, so skip them.
        if arguments[0] == "serve" or arguments == ["run", SMALL_MODEL_ID]:
            assert extract_examples(PAGES[name]) or len(extract_commands(text)) > 1
            continue
        shutil.copytree(get_tiny_model("llama").directory, SMALL_MODEL_ID, dirs_exist_ok=True)
        for file in (word for word in arguments if (ROOT / word).is_file()):
            Path(file).parent.mkdir(exist_ok=True)
            Path(file).write_text((ROOT / file).read_text("utf-8")[:3000], "utf-8")
        with pytest.raises(SystemExit, match=r"^0$"):
            cli.main(arguments)


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_documented_flags_exist(page):
    for name, *arguments in extract_commands(page.read_text("utf-8")):
        parameters = typer.main.get_command(cli.app).commands[name].params
        assert {x for x in arguments if x.startswith("-")} <= {
            x for p in parameters for x in p.opts
        }


def test_every_lang_export_is_documented():
    text = PAGES["language.md"].read_text("utf-8")
    documented_names = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))
    assert set(ql.lang.__all__) <= documented_names


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_resolve_to_files_and_headings(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text("utf-8"))
    for link, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]+))?\)", prose):
        text = (page.parent / (link or page.name)).read_text("utf-8")
        headings = [re.sub(r"[^\w -]", "", x) for x in re.findall(r"(?m)^#+ (.*)$", text)]
        assert not anchor or anchor in [x.lower().replace(" ", "-") for x in headings], link


def test_architecture_page_paths_exist():
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", PAGES["architecture.md"].read_text("utf-8"))
    assert paths and [x for x in paths if not (Path(ql.__file__).parent / x).exists()] == []
