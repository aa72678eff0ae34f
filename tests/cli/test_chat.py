"""The interactive chat: which messages reach the model for a sequence of key presses."""

import asyncio
import os
import select
import signal
import subprocess
import sys
import time

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from quantlane import load_model
from quantlane.cli import chat
from quantlane.cli.conversation import Conversation

ENTER = "\r"
UP = "\x1b[A"
CTRL_C = "\x03"
CTRL_D = "\x04"


@pytest.fixture
def run_chat(endless_model_path, monkeypatch):
    """Return a function that sends one key sequence per prompt, and returns the chat requests."""

    def run(*key_sequences, context=4096, system=None, max_tokens=4):
        model = load_model(endless_model_path, "cpu", context)
        conversations = []
        key_sequences = [*key_sequences, CTRL_D]
        original_chat = model.chat
        read_message = chat._read_message

        def record_chat(messages, **options):
            generation = original_chat(messages, **options)
            conversations.append(
                [message["content"] for message in messages if message["role"] != "assistant"]
            )
            return generation

        def send_keys_and_read(prompt_session):
            # Wait until the prompt is running, or the Up key could arrive before history loads.
            prompt_session.app.pre_run_callables.append(
                lambda: asyncio.get_running_loop().call_soon(
                    pipe_input.send_text, key_sequences.pop(0)
                )
            )
            return read_message(prompt_session)

        monkeypatch.setattr(model, "chat", record_chat)
        monkeypatch.setattr(chat, "_read_message", send_keys_and_read)
        monkeypatch.setattr(chat, "create_output", lambda **_: DummyOutput())
        with create_pipe_input() as pipe_input, create_app_session(pipe_input):
            chat.run_chat_loop(Conversation(model, system, False, {"max_tokens": max_tokens}))
        return conversations

    return run


@pytest.mark.parametrize(
    "keys",
    [
        "\x1b[200~a\r\n  b\r\n\r\n你好\r\n\x1b[201~",
        "a\r  b\r\r你好",
        "a\n  b\n\n你好",
        "a\r\n  b\r\n\r\n你好",
    ],
    ids=["bracketed", "CR", "LF", "CRLF"],
)
def test_multiline_paste_is_sent_as_one_message(run_chat, keys):
    assert run_chat(keys + ENTER) == [["a\n  b\n\n你好"]]


def test_history_keys_and_slash_commands_update_conversation(run_chat, capsys):
    key_sequences = "one\r", "/help\r", "/hlep\r", "dropped" + CTRL_C, "/usr is what?\r", "/clear\r"
    recall_keys = UP * 2 + ENTER
    assert run_chat(*key_sequences, recall_keys) == [
        ["one"],
        ["one", "/usr is what?"],
        ["/usr is what?"],
    ]
    stderr = capsys.readouterr().err
    assert "Alt-Enter" in stderr and "unknown command /hlep" in stderr


def test_context_overflow_evicts_oldest_turns(run_chat, capsys):
    questions = [f"question {index}" for index in range(8)]
    oversized_message = "word " * 200
    key_sequences = [text + ENTER for text in (*questions[:7], oversized_message, questions[7])]
    last_request = run_chat(*key_sequences, context=150, system="Be brief")[-1]
    assert (
        last_request[0] == "Be brief"
        and last_request[1:] == questions[1 - len(last_request) :]
        and 2 < len(last_request) < 9
    )
    stderr = capsys.readouterr().err
    assert "dropped the oldest turn" in stderr and stderr.count("error: ") == 1


def test_chat_continues_after_response_fills_context(run_chat):
    assert run_chat("one\r", "two\r", context=64, max_tokens=None) == [["one"], ["two"]]


def read_until(master_fd, text):
    output = b""
    deadline = time.monotonic() + 120
    while text not in output:
        assert time.monotonic() < deadline, output[-500:]
        if select.select([master_fd], [], [], 1)[0]:
            output += os.read(master_fd, 1)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_ctrl_c_stops_generation_without_exiting_chat(endless_model_path):
    master_fd, slave_fd = os.openpty()
    arguments = [sys.executable, "-m", "quantlane", "run", endless_model_path]
    arguments += ["--device", "cpu", "-c", "99999"]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], slave_fd)
    with subprocess.Popen(arguments, **streams, env=os.environ | {"TERM": "xterm"}) as process:
        try:
            for user_input in b"Hello\r", b"Go on\r":
                read_until(master_fd, b">")
                os.write(master_fd, user_input)
                # The escape code that disables bracketed paste shows that the prompt has returned.
                read_until(master_fd, b"\x1b[?2004l")
                for _ in range(200):
                    os.read(master_fd, 1)
                process.send_signal(signal.SIGINT)
                read_until(master_fd, b"(stopped)")
            read_until(master_fd, b">")
            os.write(master_fd, b"/exit\r")
            read_until(master_fd, b"\x1b[?2004l")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(master_fd)
            os.close(slave_fd)
