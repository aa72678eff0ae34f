"""`quantlane run`: generate one completion, or start an interactive chat."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from quantlane.api.model import Model
from quantlane.cli.conversation import Conversation
from quantlane.cli.generation_flags import GenerationFlags
from quantlane.cli.options import ContextLength, LoadFlags, ModelName, parse_max_memory_flag
from quantlane.cli.prompts import build_prompt, normalize_text, read_text
from quantlane.cli.terminal import format_placement, print_diagnostic
from quantlane.errors import FormatError
from quantlane.loading import open_model
from quantlane.loading.capacity import parse_memory_limits, resolve_devices
from quantlane.models.families import validate_architecture
from quantlane.text import ChatTemplate, Tokenizer


def run(
    model: ModelName,
    prompt: Annotated[
        str | None,
        Argument(metavar="PROMPT", help="Follows any piped text. If omitted on a terminal, chat."),
    ] = None,
    files: Annotated[
        list[str] | None,
        Option(
            "--file",
            "-f",
            metavar="PATH",
            help="A text file to prepend to PROMPT; - is standard input. Repeatable.",
        ),
    ] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    lora: Annotated[
        str | None, Option(metavar="PATH", help="A LoRA adapter: PEFT directory or GGUF file.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Do not apply the chat template.")] = False,
    template: Annotated[
        Path | None, Option(dir_okay=False, help="A Jinja file that overrides the chat template.")
    ] = None,
    context: ContextLength = None,
    *,
    generation_flags: GenerationFlags,
    load_flags: LoadFlags,
) -> None:
    """Generate a response to a prompt, or chat. Throughput is printed to standard error."""
    if raw and (system is not None or template is not None):
        raise ValueError(
            "--system and --template cannot be used with --raw, which skips the template"
        )
    if raw and generation_flags.reasoning_budget is not None:
        raise ValueError("--reasoning-budget needs the chat template, which --raw skips")
    options = generation_flags.to_chat_options()
    input_text = build_prompt(prompt, files or [], raw)
    template_source = None if template is None else read_text(str(template))

    loaded_model = _load_model(model, load_flags, context, raw, template_source, lora)
    options["adapter"] = lora
    conversation = Conversation(loaded_model, system and normalize_text(system), raw, options)
    if input_text is None:
        from quantlane.cli.chat import run_chat_loop  # prompt_toolkit is slow to import

        run_chat_loop(conversation)
        return
    conversation.stream_response(input_text)


def _load_model(
    model_name: str,
    load_flags: LoadFlags,
    context_length: int | None,
    is_raw: bool,
    template_source: str | None,
    lora_path: str | None,
) -> Model:
    """Validate the arguments, then load the weights while the template renderer starts."""
    parse_memory_limits(
        parse_max_memory_flag(load_flags.max_memory), resolve_devices(load_flags.device)
    )
    with open_model(model_name) as file:
        validate_architecture(file)
        tokenizer = Tokenizer.from_gguf(file)
        template = ChatTemplate(tokenizer, template_source)
        if not is_raw:
            if not template.source:
                raise FormatError("the model has no chat template: use --raw, or --template")
            template.start()
        adapters = None if lora_path is None else {lora_path: lora_path}
        model = load_flags.load_model(file, context_length, adapters=adapters)
    if len(model.placement) > 1:
        print_diagnostic(format_placement(model.placement), "weights")
    model.tokenizer = tokenizer
    model.template = template
    return model
