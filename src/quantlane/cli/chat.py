"""The interactive chat: line editing and slash commands."""

import os
import re
import sys

from prompt_toolkit import PromptSession
from prompt_toolkit.filters import is_searching
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from quantlane.cli.conversation import Conversation
from quantlane.cli.prompts import has_unread_input, normalize_text
from quantlane.cli.terminal import print_diagnostic
from quantlane.errors import ContextFullError, QuantlaneError

_USAGE_HINT = "/help lists the keys and commands; /exit or Ctrl-D exits."
_HELP_TEXT = """\
Enter      send the message; pasted lines stay one message
Alt-Enter  start a new line
Up, Down   browse the input history; Ctrl-R searches it
Ctrl-C     stop generation, or discard the input
/clear     clear the conversation history
/help      show this help
/exit      exit (also Ctrl-D)"""
_COMMAND_PATTERN = re.compile(r"/[\w?]+")


def run_chat_loop(conversation: Conversation) -> None:
    prompt_session = _create_prompt_session()
    print(_USAGE_HINT, file=sys.stderr)
    while (message := _read_message(prompt_session)) != "/exit":
        if message == "/clear":
            conversation.clear()
        elif message in ("/help", "/?"):
            print(_HELP_TEXT, file=sys.stderr)
        elif _COMMAND_PATTERN.fullmatch(message):
            print_diagnostic(f"unknown command {message}: see /help")
        elif message:
            _handle_message(conversation, message)


def _handle_message(conversation: Conversation, message: str) -> None:
    try:
        conversation.stream_response(message)
    except KeyboardInterrupt:
        print("(stopped)", file=sys.stderr)
    except ContextFullError as error:
        print_diagnostic(f"{error} (--context); you can continue the chat")
    except (QuantlaneError, ValueError) as error:
        print_diagnostic(error)


def _read_message(prompt_session: PromptSession[str]) -> str:
    try:
        return normalize_text(prompt_session.prompt()).lstrip("\n").rstrip()
    except EOFError:
        return "/exit"
    except KeyboardInterrupt:
        print(_USAGE_HINT, file=sys.stderr)
        return ""


def _create_prompt_session() -> PromptSession[str]:
    key_bindings = KeyBindings()

    @key_bindings.add("enter", filter=~is_searching)
    @key_bindings.add("c-j", filter=~is_searching)
    def handle_enter(event: KeyPressEvent) -> None:
        pending_keys = event.key_processor.input_queue
        if pending_keys and event.data + pending_keys[0].data == "\r\n":
            return
        # Not all terminals support bracketed paste, so input that is already queued after Enter is
        # treated as pasted text.
        is_pasting = pending_keys or has_unread_input()
        if is_pasting and not _COMMAND_PATTERN.fullmatch(event.current_buffer.text):
            event.current_buffer.newline(copy_margin=False)
        else:
            event.current_buffer.validate_and_handle()

    @key_bindings.add("escape", "enter")
    def insert_newline(event: KeyPressEvent) -> None:
        event.current_buffer.newline(copy_margin=False)

    # Disable cursor position requests: the terminal's response would count as queued input.
    os.environ["PROMPT_TOOLKIT_NO_CPR"] = "1"
    output = create_output(always_prefer_tty=True)
    return PromptSession("> ", multiline=True, key_bindings=key_bindings, output=output)
