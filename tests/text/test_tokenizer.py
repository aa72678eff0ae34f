"""Tokenizers, compared with llama.cpp."""

import pickle
import random
import re
import unicodedata
from functools import partial

import numpy as np
import pytest
from text.vocabularies import (
    BOS,
    EOS,
    EOT,
    IM_END,
    TEXTS,
    THINK,
    get_llama_cpp_path,
    make_bpe_metadata,
    make_sentencepiece_metadata,
    write_tokenizer_file,
)

from quantlane.errors import ContextFullError, FormatError
from quantlane.files import open_gguf
from quantlane.text import TextStream, Tokenizer
from quantlane.text.tokenizer.pretokenizers import PRE_TOKENIZERS

# llama.cpp truncates logged vocabularies mid-character, which its Python binding cannot decode.
pytestmark = pytest.mark.filterwarnings("ignore:.*llama_log_callback")


def make_random_texts(text_count):
    rng = random.Random(0)
    pieces = [
        text[offset : offset + size]
        for text in TEXTS
        for offset in range(len(text))
        for size in (1, 5)
    ]
    pieces += ["<s>", "</s>", "<|im_end|>", "<think>", "<|im_end|> \n"] * 10
    return ["".join(rng.choices(pieces, k=12)) for _ in range(text_count)]


def load_llama_cpp_vocabulary(path):
    llama_cpp = pytest.importorskip("llama_cpp")
    from llama_cpp._internals import LlamaModel

    parameters = llama_cpp.llama_model_default_params()
    parameters.vocab_only = True
    return LlamaModel(path_model=str(path), params=parameters, verbose=False)


def assert_matches_llama_cpp(path, preprocess=str):
    llama_cpp = pytest.importorskip("llama_cpp")
    tokenizer = Tokenizer.from_gguf(path)
    reference = load_llama_cpp_vocabulary(path)
    # The first few texts use partial backends, and later texts use the full backend.
    for text in map(preprocess, [*TEXTS, "", *make_random_texts(100)]):
        assert tokenizer.encode(text) == reference.tokenize(text.encode(), True, True), text
    for text in map(preprocess, TEXTS):
        assert tokenizer.encode(text, False, False) == reference.tokenize(
            text.encode(), False, False
        ), text
    token_ids = range(tokenizer.vocabulary_size)
    assert tokenizer.end_ids == {
        token_id
        for token_id in token_ids
        if llama_cpp.llama_vocab_is_eog(reference.vocab, token_id)
    }
    for text in TEXTS:
        for token_id in tokenizer.encode(text):
            assert tokenizer.token_bytes(token_id) == reference.detokenize([token_id])
    reference.close()


# Characters that llama.cpp splits incorrectly, because it approximates these models' patterns.
EXCLUDED_CHARACTERS = dict.fromkeys(["deepseek-llm", "deepseek-coder"], "[\u2028\u3000]")
EXCLUDED_CHARACTERS |= dict.fromkeys(
    ["kimi-k2", "youtu"], "[A-Z\xc0-\xde\u0410-\u042f\u0300-\u036f\u0900-\u0e7f\ufe0f]"
)


@pytest.mark.parametrize("pre_tokenizer", PRE_TOKENIZERS)
def test_byte_level_bpe_matches_llama_cpp(tmp_path, pre_tokenizer):
    preprocess = (
        partial(re.sub, EXCLUDED_CHARACTERS[pre_tokenizer], "")
        if pre_tokenizer in EXCLUDED_CHARACTERS
        else str
    )
    assert_matches_llama_cpp(
        write_tokenizer_file(tmp_path / "m", make_bpe_metadata(pre_tokenizer)), preprocess
    )


@pytest.mark.parametrize(
    "settings", [{}, {"add_space_prefix": False}, {"add_bos_token": False, "add_eos_token": True}]
)
def test_sentencepiece_matches_llama_cpp(tmp_path, settings):
    assert_matches_llama_cpp(
        write_tokenizer_file(tmp_path / "m", make_sentencepiece_metadata(**settings))
    )


@pytest.mark.parametrize(
    ("pre_tokenizer", "pieces"),
    [("llama-bpe", ["333", "3", "+", "777"]), ("qwen2", list("3333+777"))],
)
def test_pre_tokenizer_determines_digit_grouping(pre_tokenizer, pieces):
    tokens = ["3", "7", "+", "33", "77", "333", "777", "3333"]
    merges = ["3 3", "7 7", "33 33", "33 3", "77 7"]
    tokenizer = Tokenizer(
        make_bpe_metadata(pre_tokenizer, tokens=tokens, token_type=[1] * 8, merges=merges)
    )
    assert [tokens[index] for index in tokenizer.encode("3333+777", False)] == pieces


@pytest.mark.parametrize(
    "pre_tokenizer", ["llama-bpe", "smollm", "qwen35", "tekken", "sentencepiece"]
)
def test_text_and_long_character_repetitions_round_trip(pre_tokenizer):
    is_sentencepiece = pre_tokenizer == "sentencepiece"
    metadata = (
        make_sentencepiece_metadata() if is_sentencepiece else make_bpe_metadata(pre_tokenizer)
    )
    tokenizer = Tokenizer(metadata)
    for text in [*TEXTS[:-1], "\0\x7f", "Z" * 131072, " " * 131072, "\n" * 131072]:
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_eos_token_ids_extend_end_ids():
    tokenizer = Tokenizer(make_bpe_metadata() | {"tokenizer.ggml.eos_token_ids": [EOS, THINK, -1]})
    assert tokenizer.end_ids == {EOS, IM_END, EOT, THINK}


def test_special_tokens_are_encoded_and_decoded(tmp_path):
    with open_gguf(write_tokenizer_file(tmp_path / "m", make_bpe_metadata())) as file:
        tokenizer = Tokenizer.from_gguf(file)
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.end_ids) == (BOS, EOS, {EOS, IM_END, EOT})
    token_ids = tokenizer.encode("<think><|im_end|>")
    assert token_ids == [BOS, THINK, IM_END]
    assert tokenizer.decode(np.array(token_ids)) == "<think>"
    assert tokenizer.decode(token_ids, special=True) == "<s><think><|im_end|>"
    plain_ids = tokenizer.encode("<think><|im_end|>", parse_special=False)
    assert THINK in plain_ids and IM_END not in plain_ids


VOCABULARIES_WITH_EXPECTED_IDS = """bert-bge command-r deepseek-coder deepseek-llm falcon gemma-4
    gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 qwen35 refact starcoder"""


@pytest.mark.parametrize("name", VOCABULARIES_WITH_EXPECTED_IDS.split())
def test_published_vocabulary_matches_recorded_llama_cpp_ids(name):
    path = get_llama_cpp_path(f"ggml-vocab-{name}.gguf")
    tokenizer = Tokenizer.from_gguf(path)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    # A long text builds the full backend and skips the partial backends.
    tokenizer.encode("a " * 20_000)
    for text, line in zip(texts if texts[-1] else texts[:-1], lines, strict=True):
        if name != "qwen35" or unicodedata.is_normalized("NFC", text):  # llama.cpp lacks NFC
            assert tokenizer.encode(text, False) == list(map(int, line.split())), text


@pytest.mark.parametrize("name", ["aquila", "baichuan", "nomic-bert-moe"])
def test_published_vocabulary_matches_llama_cpp(name):
    path = get_llama_cpp_path(f"ggml-vocab-{name}.gguf")
    # Aquila's file has no tokenizer.ggml.pre key, for which llama.cpp assumes "default".
    with open_gguf(path) as file:
        tokenizer = Tokenizer({"tokenizer.ggml.pre": "default", **file.metadata})
    reference = load_llama_cpp_vocabulary(path)
    test_input = get_llama_cpp_path("ggml-vocab-gpt-2.gguf.inp").read_bytes().decode()
    for text in test_input.split("\n__ggml_vocab_test__\n") + TEXTS[:-1]:
        assert tokenizer.encode(text) == reference.tokenize(text.encode(), True, True), text


def test_gemma_4_has_end_ids_and_visible_channel_tokens():
    tokenizer = Tokenizer.from_gguf(get_llama_cpp_path("ggml-vocab-gemma-4.gguf"))
    assert tokenizer.end_ids == {1, 50, 106}  # as in Gemma 4's generation_config.json
    token_ids = tokenizer.encode("<|turn><|channel> a  b\n\n🦙\U000e0001<channel|>")
    assert token_ids[:3] == [2, 105, 100]
    assert tokenizer.decode(token_ids) == "<|channel> a  b\n\n🦙\U000e0001<channel|>"


def test_kimi_splits_at_uppercase_and_han_boundaries():
    """Splitting follows Kimi's original tokenizer, whereas llama.cpp ignores letter case."""
    tokenizer = Tokenizer(make_bpe_metadata("kimi-k2"))
    words = ["camel", "Case", "HTTPServer", "我想在", "apple", "工作", "131", "415", "1", " I'd"]
    assert tokenizer.encode("".join(words)) == [
        token_id for word in words for token_id in tokenizer.encode(word)
    ]


def test_qwen_applies_nfc_and_decodes_html_tags_as_text():
    tokenizer = Tokenizer.from_gguf(get_llama_cpp_path("ggml-vocab-qwen2.gguf"))
    assert tokenizer.encode("nai\u0308ve") == tokenizer.encode("naïve")
    tag_id = tokenizer._tokens.index("</s>")
    token_ids = [*tokenizer.encode("a <s>b"), tag_id, *tokenizer.encode(" c")]
    assert "".join(TextStream(tokenizer).pieces(token_ids)) == "a <s>b</s> c"
    assert tokenizer.decode(tokenizer.encode("a <s>b</s> c")) == "a <s>b</s> c"


def test_html_tag_is_control_token_only_if_declared():
    metadata = make_bpe_metadata(eos_token_id=IM_END)
    metadata["tokenizer.ggml.token_type"][:5] = [1] * 5
    tokenizer = Tokenizer(metadata)
    assert tokenizer.end_ids == {IM_END, EOT}
    assert tokenizer.decode([EOS, EOT]) == "</s>"


def test_merges_never_produce_control_token():
    tokens = ["<s>", "<", "s", ">", "<s"]
    token_types = [3, 1, 1, 1, 1]
    metadata = make_sentencepiece_metadata(add_space_prefix=False) | {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": token_types,
    }
    assert Tokenizer(metadata).encode("<s>", False, parse_special=False) == [4, 3]


@pytest.mark.parametrize("make_metadata", [make_bpe_metadata, make_sentencepiece_metadata])
def test_tokenizer_is_picklable(make_metadata):
    tokenizer = Tokenizer(make_metadata())
    token_ids = tokenizer.encode(TEXTS[0] * 300)
    assert pickle.loads(pickle.dumps(tokenizer)).encode(TEXTS[0] * 300) == token_ids


def test_length_precheck_accepts_prompt_that_fits():
    tokenizer = Tokenizer(make_bpe_metadata())
    text = "<|im_start|>" * 10_000
    token_ids = tokenizer.encode_prompt(text)
    assert tokenizer.encode_prompt(text, context=len(token_ids)) == token_ids
    with pytest.raises(ContextFullError, match="120,000 characters"):
        tokenizer.encode_prompt(text, context=len(token_ids) // 2)


def test_malformed_vocabulary_entries_preserve_ids():
    tokens = ["\udcf0\udc9f", "\udcff", "\0", "", "a", "b", "ab"]
    merges = ["\udcff a", "a c", "", "a  b", "a b"]
    tokenizer = Tokenizer(
        make_bpe_metadata("qwen2", tokens=tokens, token_type=[1] * 7, merges=merges)
    )
    assert list(map(tokenizer.token_bytes, range(4))) == [b"\xf0\x9f", b"\xff", b"\0", b""]
    for _ in range(12):  # covers the partial backends and the full backend
        assert tokenizer.encode("aba") == [6, 4]


def test_unidentified_pre_tokenizer_is_rejected():
    with pytest.raises(FormatError, match=r"tokenizer\.ggml\.pre.*quantlane convert"):
        Tokenizer(make_bpe_metadata(pre=None))


@pytest.mark.parametrize("name", ["gpt-2", "mpt", "starcoder"])
def test_missing_pre_tokenizer_is_inferred_from_vocabulary(name):
    with open_gguf(get_llama_cpp_path(f"ggml-vocab-{name}.gguf")) as file:
        metadata = dict(file.metadata)
    expected = Tokenizer(metadata).encode("".join(TEXTS))
    del metadata["tokenizer.ggml.pre"]
    assert Tokenizer(metadata).encode("".join(TEXTS)) == expected


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"pre": "novel"}, "'novel'"),
        ({"model": "rwkv"}, "'rwkv'"),
        ({"tokens": []}, "no vocabulary"),
        ({"tokens": [1, 2]}, "tokens is not an array of str"),
        ({"token_type": [1]}, "token_type has 1 entries"),
        ({"merges": []}, "no merges"),
        ({"bos_token_id": "1"}, "bos_token_id has type str"),
    ],
)
def test_invalid_metadata_error_names_key(settings, expected_message):
    with pytest.raises(FormatError, match=expected_message):
        Tokenizer(make_bpe_metadata(**settings))


def test_invalid_arguments_raise():
    tokenizer = Tokenizer(make_bpe_metadata())
    for index in -1, tokenizer.vocabulary_size:
        with pytest.raises(ValueError, match="outside the vocabulary"):
            tokenizer.decode([index])
    with pytest.raises(TypeError):
        tokenizer.decode([1.0])
    with pytest.raises(TypeError, match="not bytes"):
        tokenizer.encode(b"text")
    with pytest.raises(ValueError, match="character 1"):
        tokenizer.encode("a\udcff")
