"""`quantlane serve`: serve models over HTTP."""

import json
import logging
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from quantlane.api.model import Model
from quantlane.cli.options import LoadFlags, parse_max_memory_flag
from quantlane.cli.progress_indicator import ProgressIndicator
from quantlane.cli.prompts import read_text
from quantlane.cli.request_default_flags import RequestDefaultFlags
from quantlane.cli.terminal import escape_unprintable, format_placement
from quantlane.files.hub_address import parse_hub_address
from quantlane.loading import open_model
from quantlane.loading.context_length import get_max_context_length

if TYPE_CHECKING:
    from fastapi import FastAPI

_EXAMPLE_BODIES: dict[str, dict[str, object]] = {
    "chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
    "completions": {"prompt": "Once upon a time"},
    "embeddings": {"input": "Hi"},
    "rerank": {"query": "Hi", "documents": ["Hello", "Goodbye"]},
}


def serve(
    models: Annotated[
        list[str],
        Argument(
            metavar="MODEL...",
            help="GGUF files, safetensors directories or hub repositories. "
            "NAME=MODEL sets the model name for requests.",
        ),
    ],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port; 0 selects a free port.")] = 8080,
    api_key: Annotated[
        str | None, Option(envvar="QUANTLANE_API_KEY", help="Require this key, except on /health.")
    ] = None,
    no_auth: Annotated[
        bool, Option("--no-auth", help="Allow a non-loopback --host without an API key.")
    ] = False,
    allow_origin: Annotated[
        list[str] | None,
        Option(metavar="ORIGIN", help="Allow CORS requests from this origin. Repeatable."),
    ] = None,
    lora: Annotated[
        list[str] | None,
        Option(metavar="NAME=PATH", help="A LoRA adapter for the first model. Repeatable."),
    ] = None,
    template: Annotated[
        Path | None, Option(dir_okay=False, help="A Jinja chat template for the first model.")
    ] = None,
    max_queue: Annotated[int, Option(min=1, help="Maximum running and waiting completions.")] = 512,
    grace: Annotated[int, Option(min=0, help="Graceful shutdown timeout in seconds.")] = 30,
    context: Annotated[
        int | None,
        Option(
            "--context",
            "-c",
            min=1,
            help="Maximum tokens of prompt plus output. "
            "[default: the model's context length, limited by memory]",
        ),
    ] = None,
    *,
    default_flags: RequestDefaultFlags,
    load_flags: LoadFlags,
) -> None:
    """Serve models through OpenAI- and Anthropic-compatible HTTP APIs."""
    from quantlane.server import access, create_app, launcher

    # Validate the arguments before any model is downloaded.
    access.AccessRules(api_key, allow_origin or ())
    sources = _parse_named_sources(models)
    adapters = _parse_named_sources(lora or [])
    template_source = None if template is None else read_text(str(template))
    is_loopback_only = api_key is None and not no_auth
    defaults = default_flags.to_defaults()
    loaded_models: dict[str, Model] = {}

    def load_app() -> "FastAPI":
        logger = logging.getLogger("quantlane")
        logger.setLevel(logging.INFO)
        for name, source in sources.items():
            with open_model(source) as file:
                remaining_model_count = len(sources) - len(loaded_models)
                context_length = context or get_max_context_length(
                    file,
                    load_flags.device,
                    load_flags.cache_format,
                    remaining_model_count,
                    parse_max_memory_flag(load_flags.max_memory),
                )
                model = load_flags.load_model(
                    file, context_length, adapters=None if loaded_models else adapters
                )
            if template_source and not loaded_models:
                model.template = template_source
            loaded_models[name] = model
            logger.info(
                "loaded %s (%s, context length %d); compiling kernels",
                escape_unprintable(name),
                format_placement(model.placement),
                model.context,
            )
            with ProgressIndicator("Warming up", model.device):
                model.warm_up()
            if _can_chat(model):
                model.template.start()
        return create_app(
            loaded_models,
            api_key,
            allow_origins=allow_origin or (),
            max_queue=max_queue,
            defaults=defaults,
        )

    def report_ready() -> None:
        curl_example = _format_curl_example(url, loaded_models, api_key is not None)
        print(f"Ready at {url}. Try:\n{curl_example}", flush=True)

    with launcher.create_listener(host, port, is_loopback_only) as listener:
        address, port = listener.getsockname()[:2]
        address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
        launcher.run_server(load_app, report_ready, listener, grace)


def _parse_named_sources(arguments: list[str]) -> dict[str, str]:
    """Map names to sources. The default name is a repository's address or a path's basename."""
    sources: dict[str, str] = {}
    for argument in arguments:
        name, _, source = argument.partition("=")
        if os.path.exists(path := os.path.expanduser(argument)):
            name = Path(os.path.abspath(path)).name.removesuffix(".gguf")
            source = argument
        elif parse_hub_address(argument):  # a URL query may contain "="
            name = source = argument
        if name in sources:
            raise ValueError(f"duplicate name {name!r}: rename one with NAME={source or argument}")
        sources[name] = source or argument
    return sources


def _can_chat(model: Model) -> bool:
    return "generate" in model.tasks and bool(model.template.source)


def _format_curl_example(url: str, models: dict[str, Model], has_api_key: bool) -> str:
    name, model = next(iter(models.items()))
    route = "rerank" if "rerank" in model.tasks else "embeddings"
    if "generate" in model.tasks:
        route = "chat/completions" if _can_chat(model) else "completions"
    auth_header = ' -H "Authorization: Bearer $QUANTLANE_API_KEY"' if has_api_key else ""
    body = shlex.quote(json.dumps({"model": name} | _EXAMPLE_BODIES[route]))
    return f"curl {url}/v1/{route}{auth_header} -d {body}"
