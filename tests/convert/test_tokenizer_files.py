"""A converted tokenizer produces the same ids as transformers, for every source file format."""

import functools
import io
import json
import random
import warnings

import pytest
from text.vocabularies import TEXTS, write_tokenizer_file
from tiny_encoders import train_unigram_tokenizer, train_wordpiece_tokenizer
from tiny_models import TEXT, train_tokenizer

from quantlane.quantizing.convert.vocabulary import _TEKKEN_PATTERN, build_tokenizer_metadata
from quantlane.text import ChatTemplate, Tokenizer
from quantlane.text.tokenizer.byte_level_bpe import build_split_steps
from quantlane.text.tokenizer.pretokenizers import PRE_TOKENIZERS

transformers = pytest.importorskip("transformers")

TEXT_FRAGMENTS = [
    *" \n\t",
    "  ",
    "<s>",
    "</s>",
    "<|im_end|>",
    "<|im_start|>",
    "<new>",
    "newer",
    "NEWER",
]
TEXT_FRAGMENTS += [
    "the",
    " the",
    "nai\u0308ve",
    "\ufb01",
    "ΟΔΟΣ",
    "éÉcole",
    "12345",
    "▁",
    "\x1c",
    "_",
    "!",
]
SAMPLES = ["", *TEXTS, TEXT]
SAMPLES += [
    "".join(random.Random(seed).choices(TEXT_FRAGMENTS, k=seed % 7 + 1)) for seed in range(250)
]


@functools.cache
def get_trained_tokenizer(tokenizer_type):
    if tokenizer_type != "tekken":
        return train_tokenizer(tokenizer_type).to_str()
    tokenizer = json.loads(get_trained_tokenizer("llama-bpe"))
    tokenizer["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = _TEKKEN_PATTERN
    return json.dumps(tokenizer)


def write_files(model_directory, files):
    for name, content in files.items():
        (model_directory / name).parent.mkdir(exist_ok=True)
        if not isinstance(content, bytes):
            content = (content if isinstance(content, str) else json.dumps(content)).encode()
        (model_directory / name).write_bytes(content)


def make_tokenizer_json(tokenizer_type, model=(), **stages):
    tokenizer = json.loads(get_trained_tokenizer(tokenizer_type)) | stages
    tokenizer["model"].update(model)
    return tokenizer


def make_tokenizer_with_token(tokenizer_type, content, **flags):
    tokenizer = make_tokenizer_json(tokenizer_type)
    ids = [
        *tokenizer["model"]["vocab"].values(),
        *(token["id"] for token in tokenizer["added_tokens"]),
    ]
    tokenizer["added_tokens"].append({"id": max(ids) + 1} | make_added_token(content, **flags))
    return tokenizer


def make_added_token(content, **flags):
    names = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return {"content": content} | dict.fromkeys(names, False) | flags


def convert_tokenizer(model_directory):
    return build_tokenizer_metadata(model_directory, {"vocab_size": 448})


def assert_same_token_ids(model_directory, files, model_type="llama", **settings):
    """Compare with transformers, also after export to tokenizer.json. Return the GGUF metadata."""
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"} | settings
    config = {"model_type": model_type}
    write_files(model_directory, {"config.json": config, "tokenizer_config.json": settings} | files)
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    metadata = convert_tokenizer(model_directory)
    gguf_tokenizer = Tokenizer.from_gguf(
        write_tokenizer_file(model_directory / "tokenizer.gguf", metadata)
    )
    exported_tokenizer = type(hf_tokenizer.backend_tokenizer).from_str(
        json.dumps(gguf_tokenizer.to_tokenizer_json())
    )
    for text in SAMPLES:
        assert gguf_tokenizer.encode(text) == hf_tokenizer(text).input_ids, text
        assert exported_tokenizer.encode(text).ids == gguf_tokenizer.encode(
            text, add_special_tokens=False
        ), text
    return metadata


@pytest.mark.parametrize("ignore_merges", [False, True])
@pytest.mark.parametrize(
    "tokenizer_type", ["sentencepiece", "llama-bpe", "qwen2", "qwen35", "smollm"]
)
def test_bpe_tokenizers_match_transformers(tmp_path, tokenizer_type, ignore_merges):
    tokenizer = make_tokenizer_json(tokenizer_type, {"ignore_merges": ignore_merges})
    # Leave the last 30 tokens without a merge, and use the legacy string format for merges.
    tokenizer["model"]["merges"] = [" ".join(pair) for pair in tokenizer["model"]["merges"][:-30]]
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_same_token_ids(tmp_path, {"tokenizer.json": tokenizer})


@pytest.mark.parametrize(
    "step",
    [
        *({"type": name} for name in ("NFD", "NFKC", "NFKD", "Lowercase")),
        {"type": "Strip", "strip_left": True, "strip_right": False},
        {"type": "Replace", "pattern": {"String": "\t"}, "content": "    "},
        {"type": "Prepend", "prepend": " "},
    ],
    ids=lambda step: step["type"],
)
def test_non_portable_normalizers_apply_with_warning(tmp_path, step):
    tokenizer = make_tokenizer_with_token("qwen2", "NEWER", normalized=True)
    tokenizer["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "NFC"}, step]}
    with pytest.warns(UserWarning, match=f"normalizer.*{step['type']}.*other programs"):
        assert_same_token_ids(tmp_path, {"tokenizer.json": tokenizer})


@pytest.mark.parametrize(
    "settings",
    [{}, {"do_lower_case": False}, {"strip_accents": False}, {"tokenize_chinese_chars": False}],
)
def test_wordpiece_matches_transformers(tmp_path, settings):
    tokenizer = train_wordpiece_tokenizer(settings.get("do_lower_case", True))
    tokenizer.add_tokens(["NEWER"])
    files = {"tokenizer.json": tokenizer.to_str()}
    gguf_tokenizer = Tokenizer(
        assert_same_token_ids(tmp_path, files, tokenizer_class="BertTokenizer", **settings)
    )
    assert gguf_tokenizer.decode(gguf_tokenizer.encode("the foxes jump")) == "the foxes jump"
    assert gguf_tokenizer.encode("[SEP]", False) == gguf_tokenizer.separator_ids == [3]
    assert 3 not in gguf_tokenizer.encode("[SEP]", False, parse_special=False)


def test_vocab_txt_converts_without_tokenizer_json(tmp_path):
    ids = train_wordpiece_tokenizer().get_vocab()
    files = {"vocab.txt": "".join(f"{word}\n" for word in sorted(ids, key=ids.get))}
    metadata = assert_same_token_ids(tmp_path, files, "bert", tokenizer_class="BertTokenizer")
    write_files(tmp_path, {"vocab.txt": "\ufeff" + files["vocab.txt"].replace("\n", "\r\n")})
    assert convert_tokenizer(tmp_path) == metadata


@pytest.mark.parametrize("name", ["PreTrainedTokenizerFast", "XLMRobertaTokenizer"])
def test_unigram_matches_transformers(tmp_path, name):
    files = {"tokenizer.json": train_unigram_tokenizer().to_str()}
    gguf_tokenizer = Tokenizer(
        assert_same_token_ids(tmp_path, files, "xlm-roberta", tokenizer_class=name)
    )
    assert gguf_tokenizer.decode(gguf_tokenizer.encode("the  \uff46ox\n")) == "the fox"
    assert gguf_tokenizer.separator_ids == [2, 2]
    assert 2 not in gguf_tokenizer.encode("</s>", False, parse_special=False)


def test_gemma4_stores_merges_under_standard_key(tmp_path):
    tokenizer = make_tokenizer_with_token("gemma", "<|channel>", special=True)
    metadata = assert_same_token_ids(tmp_path, {"tokenizer.json": tokenizer}, "gemma4_text")
    assert metadata["tokenizer.ggml.model"] == "gemma4" and metadata["tokenizer.ggml.merges"]
    gguf_tokenizer = Tokenizer(metadata)
    assert gguf_tokenizer.decode(gguf_tokenizer.encode("<|channel> a<|im_end|>")) == "<|channel> a"


@pytest.mark.parametrize(
    "pretokenizer_name", ["deepseek-v3", "deepseek-llm", "deepseek-coder", "kimi-k2"]
)
def test_pretokenizer_name_is_detected(tmp_path, pretokenizer_name):
    patterns = [
        pattern.replace(r"\r\n", "\r\n") for pattern in PRE_TOKENIZERS[pretokenizer_name].patterns
    ]
    digits = {"type": "Digits", "individual_digits": True}
    steps = [
        digits if step.get("pattern") == {"Regex": r"\p{N}"} else step
        for step in build_split_steps(patterns)
    ]
    tokenizer = make_tokenizer_json(
        "gpt-2", pre_tokenizer={"type": "Sequence", "pretokenizers": steps}
    )
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert (
            assert_same_token_ids(tmp_path, {"tokenizer.json": tokenizer})["tokenizer.ggml.pre"]
            == pretokenizer_name
        )


def test_unknown_pretokenizer_applies_with_warning(tmp_path):
    step = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}
    with pytest.warns(UserWarning, match="pre_tokenizer.*other programs"):
        assert_same_token_ids(
            tmp_path, {"tokenizer.json": make_tokenizer_json("gpt-2", pre_tokenizer=step)}
        )


def test_tekken_splits_at_non_ascii_letter_case_boundary(tmp_path):
    tokenizer = make_tokenizer_json("tekken", {"ignore_merges": True})
    tokenizer["model"]["vocab"] |= {"©Ã": 400}  # spans the boundary between the letters of "éÉ"
    tokenizer["model"]["merges"].insert(0, ["©", "Ã"])
    assert (
        assert_same_token_ids(tmp_path, {"tokenizer.json": tokenizer})["tokenizer.ggml.pre"]
        == "tekken"
    )


@pytest.mark.parametrize(
    "options",
    [
        *({"prepend_scheme": scheme, "split": False} for scheme in ("first", "always", "never")),
        {"prepend_scheme": "first", "split": True},
        {"add_prefix_space": True},
    ],
    ids=str,
)
def test_metaspace_matches_transformers(tmp_path, options):
    step = {"type": "Metaspace", "replacement": "▁"} | options
    tokenizer = make_tokenizer_with_token("sentencepiece", "<new>", lstrip=True, normalized=True)
    tokenizer |= {"normalizer": None, "pre_tokenizer": step}
    assert_same_token_ids(tmp_path, {"tokenizer.json": tokenizer})


LLAMA_SETTINGS = [{}, {"legacy": True}, {"legacy": False}, {"add_prefix_space": False}]


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("settings", LLAMA_SETTINGS, ids=str)
def test_llama_tokenizer_class_overrides_tokenizer_json(tmp_path, model_type, settings):
    files = {"tokenizer.json": make_tokenizer_json("sentencepiece")}
    assert_same_token_ids(
        tmp_path, files, model_type, tokenizer_class="LlamaTokenizerFast", **settings
    )


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("settings", LLAMA_SETTINGS[:3], ids=str)
def test_sentencepiece_converts_without_tokenizer_json(tmp_path, model_type, settings):
    from sentencepiece import SentencePieceTrainer

    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    files = {"tokenizer.model": model.getvalue(), "added_tokens.json": {"<new>": 400}}
    settings = settings | {"add_bos_token": True, "add_eos_token": True}
    assert_same_token_ids(tmp_path, files, model_type, tokenizer_class="LlamaTokenizer", **settings)


@pytest.mark.parametrize(
    ("tokenizer_type", "name"), [("qwen2", "Qwen2Tokenizer"), ("gpt-2", "GPT2Tokenizer")]
)
def test_vocab_and_merges_convert_without_tokenizer_json(tmp_path, tokenizer_type, name):
    model = make_tokenizer_json(tokenizer_type)["model"]
    merges = "".join(f"{left} {right}\r\n" for left, right in model["merges"])
    files = {"vocab.json": model["vocab"], "merges.txt": f"#version: 0.2\r\n{merges}"}
    files["added_tokens.json"] = {"newer": 400, "<new>": 401}
    files["special_tokens_map.json"] = {"additional_special_tokens": ["<new>", "<|im_start|>"]}
    settings = {"bos_token": "<s>", "eos_token": "<|im_end|>", "pad_token": "</s>"}
    assert_same_token_ids(tmp_path, files, tokenizer_class=name, unk_token=None, **settings)


@pytest.mark.parametrize("tokenizer_type", ["sentencepiece", "qwen2"])
@pytest.mark.parametrize(
    "flags",
    ["", "lstrip", "rstrip special", "single_word", "normalized", "normalized lstrip rstrip"],
)
def test_added_token_flags_match_transformers(tmp_path, tokenizer_type, flags):
    tokenizer = make_tokenizer_with_token(
        tokenizer_type, "newer", **dict.fromkeys(flags.split(), True)
    )
    assert_same_token_ids(tmp_path, {"tokenizer.json": tokenizer})


def test_tokenizer_config_overrides_and_extends_added_tokens(tmp_path):
    added_tokens = {
        "2": make_added_token("</s>", special=True, rstrip=True),
        "401": make_added_token("<new>", lstrip=True),
    }
    files = {
        "tokenizer.json": make_tokenizer_json("qwen2"),
        "special_tokens_map.json": {"pad_token": "the"},
    }
    special_tokens = {"extra_special_tokens": {"image_token": "newer"}, "eos_token": "</s>"}
    assert_same_token_ids(tmp_path, files, added_tokens_decoder=added_tokens, **special_tokens)


def test_special_tokens_map_overrides_legacy_config(tmp_path):
    special_tokens = {
        "eos_token": {"content": "<|im_end|>"},
        "pad_token": {"content": "<new>", "rstrip": True},
    }
    files = {
        "tokenizer.json": make_tokenizer_json("qwen2"),
        "special_tokens_map.json": special_tokens,
    }
    metadata = assert_same_token_ids(tmp_path, files, eos_token="</s>")
    assert [metadata[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "padding")] == [4, 401]


@pytest.mark.parametrize("tokenizer_type", ["llama-bpe", "qwen2"])
@pytest.mark.parametrize("should_add_tokens", [False, True])
def test_post_processor_determines_bos_and_eos(tmp_path, tokenizer_type, should_add_tokens):
    settings = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "add_bos_token": should_add_tokens,
        "add_eos_token": should_add_tokens,
    }
    assert_same_token_ids(
        tmp_path, {"tokenizer.json": make_tokenizer_json(tokenizer_type)}, **settings
    )


NAMED_TEMPLATES = {"default": "plain {{ bos_token }}", "tool_use": "tools é"}


@pytest.mark.parametrize(
    ("files", "template"),
    [
        ({}, [{"name": name, "template": text} for name, text in NAMED_TEMPLATES.items()]),
        ({}, NAMED_TEMPLATES),
        ({"chat_template.jinja": "line\r\nline"}, NAMED_TEMPLATES),
        ({"chat_template.jinja": "plain", "additional_chat_templates/tool_use.jinja": "é"}, "old"),
    ],
)
def test_chat_templates_match_transformers(tmp_path, files, template):
    files = files | {"tokenizer.json": make_tokenizer_json("qwen2")}
    metadata = assert_same_token_ids(tmp_path, files, chat_template=template, bos_token="<s>")
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    messages = [{"role": "user", "content": "Hi"}]
    for tools in None, [{"name": "add"}]:
        expected = hf_tokenizer.apply_chat_template(messages, tools, tokenize=False)
        assert ChatTemplate(Tokenizer(metadata)).render(messages, tools=tools) == expected


@pytest.mark.parametrize(
    "tokenizer_type", ["sentencepiece", "llama-bpe", "qwen2", "qwen35", "smollm", "tekken"]
)
def test_exported_tokenizer_round_trips(tmp_path, tokenizer_type):
    qt = pytest.importorskip("quantlane.torch")
    files = {"tokenizer.json": make_tokenizer_with_token(tokenizer_type, "newer", rstrip=True)}
    original_metadata = assert_same_token_ids(
        tmp_path, files, chat_template=NAMED_TEMPLATES, bos_token="<s>", eos_token="</s>"
    )
    qt.load_tokenizer(tmp_path / "tokenizer.gguf").save_pretrained(tmp_path / "saved")
    with warnings.catch_warnings(action="error"):
        exported_metadata = convert_tokenizer(tmp_path / "saved")
    original_tokenizer = Tokenizer(original_metadata)
    exported_tokenizer = Tokenizer(exported_metadata)
    assert list(map(exported_tokenizer.encode, SAMPLES)) == list(
        map(original_tokenizer.encode, SAMPLES)
    )
    assert exported_tokenizer.chat_templates == NAMED_TEMPLATES
    for key in "pre", "tokens", "token_type", "eos_token_id":
        assert (
            exported_metadata[f"tokenizer.ggml.{key}"] == original_metadata[f"tokenizer.ggml.{key}"]
        ), key
