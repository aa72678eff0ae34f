"""Small vocabularies for tests, as GGUF metadata."""

import os
from collections import Counter
from functools import cache
from itertools import chain, count, pairwise
from pathlib import Path

import gguf
import pytest

from quantlane.text import Tokenizer

TEXTS = [
    "Hello, world! It's what they'RE saying: I'd've WON'T go. camelCaseHTTPServer a/b//\n/c",
    "3333+777 = 4110, 1234567.89 or ٣٤٥ ½ x2 $5 <=> `^~|`",
    " a  b   c    \n\n\n  d\t\t\r\n e \n \n       f\u00a0\u00a0g\u3000\u2028h                  ",
    "🦙🦙 😶\u200d🌫\ufe0f 👍🏽!! ✅",
    "我想在apple工作1314151天。こんにちは 안녕하세요",
    "Äpfel ÉCOLE naïve cafe\u0301 Привет МИР नमस्ते दुनिया สวัสดี",
    "<s><|im_start|>user\nhi <think> so</think><|im_end|>\n<|im_start",
]
CONTROL_TOKENS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|eot_id|>"]
USER_DEFINED_TOKENS = ["<think>", "</think>"]
BOS, EOS, IM_START, IM_END, EOT, THINK = range(6)


def _build_byte_alphabet():
    """Return GPT-2's character for each byte: itself if printable, else the next from U+0100."""
    unused_code_points = count(256)
    return [
        chr(byte if chr(byte).isprintable() and byte != 32 else next(unused_code_points))
        for byte in range(256)
    ]


@cache
def _train_bpe(byte_level):
    """Learn merges on unsplit text. Many cross word boundaries, so a wrong split changes the ids.

    The `tokenizers` package has no trainer since version 1.0.
    """
    texts = TEXTS[:-1]
    alphabet = _build_byte_alphabet() if byte_level else []
    if not byte_level:
        texts = [text.replace(" ", "▁") for text in texts if "🦙" not in text]
    windows = [text[start : start + 4] for text in texts for start in range(len(text))]
    words = [
        [alphabet[byte] for byte in window.encode()] if byte_level else list(window)
        for window in windows
    ]
    tokens = sorted({*alphabet, *chain(*words)})
    merges = []
    while pairs := Counter(chain(*map(pairwise, words))):
        left, right = max(pairs, key=pairs.get)
        tokens.append(left + right)
        merges.append(f"{left} {right}")
        for word in words:
            for i in reversed(range(len(word) - 1)) if left in word else ():
                if word[i : i + 2] == [left, right]:
                    word[i : i + 2] = [left + right]
    return list(dict.fromkeys(tokens)), list(dict.fromkeys(merges))


def _build_metadata(tokens, token_types, **settings):
    settings = {
        "tokens": CONTROL_TOKENS + USER_DEFINED_TOKENS + tokens,
        "token_type": [3] * len(CONTROL_TOKENS) + [4] * len(USER_DEFINED_TOKENS) + token_types,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    } | settings
    return {f"tokenizer.ggml.{key}": value for key, value in settings.items() if value is not None}


def make_bpe_metadata(pre="llama-bpe", **settings):
    tokens, merges = _train_bpe(byte_level=True)
    metadata = _build_metadata(tokens, [1] * len(tokens), model="gpt2", pre=pre, merges=merges)
    return metadata | {f"tokenizer.ggml.{key}": value for key, value in settings.items()}


def make_sentencepiece_metadata(**settings):
    pieces, _ = _train_bpe(byte_level=False)
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + pieces
    scores = [-float(index % 7) for index in range(7 + len(tokens))]  # many scores are tied
    token_types = [6] * 256 + [1] * len(pieces)
    return _build_metadata(tokens, token_types, model="llama", scores=scores, **settings)


def make_tokenizer(*tokens):
    """Return a tokenizer with `tokens`, and their ids. Integers become byte tokens."""
    names = [token if isinstance(token, str) else f"<0x{token:02X}>" for token in tokens]
    token_types = [1 if isinstance(token, str) else 6 for token in tokens]
    return Tokenizer(_build_metadata(names, token_types, model="llama")), list(
        range(7, 7 + len(tokens))
    )


def write_tokenizer_file(path, metadata):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in metadata.items():
        value_type = gguf.GGUFValueType.UINT32 if key.endswith("_id") else None
        writer.add_key_value(key, value, value_type or gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def get_llama_cpp_path(name):
    """Return a path in llama.cpp's test data, which .ci/run downloads."""
    if "LLAMA_CPP_SOURCE" not in os.environ:
        pytest.skip("set LLAMA_CPP_SOURCE to a checkout of llama.cpp")
    return Path(os.environ["LLAMA_CPP_SOURCE"], "models", name)
