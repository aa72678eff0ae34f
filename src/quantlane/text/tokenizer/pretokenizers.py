"""The pre-tokenizer patterns of each model family, by their name in `tokenizer.ggml.pre`."""

import hashlib
from typing import NamedTuple

from quantlane.errors import FormatError


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each pattern splits the output of the previous one
    ignore_merges: bool = False  # a word that is in the vocabulary skips merging
    add_bos_token: bool = False  # the default if the metadata has no value


CASE_INSENSITIVE_CONTRACTION_PATTERN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_CONTRACTION_PATTERN = r"'(?:[sStTmMdD]|[rR][eE]|[vV][eE]|[lL][lL])"
_WORD_PREFIX_PATTERN = r"[^\r\n\p{L}\p{N}]?"
_WHITESPACE_PATTERN = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2_PATTERN = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
# As in llama.cpp, only ASCII letters are distinguished by case.
_UPPERCASE_PATTERN = r"(?:(?![a-z])[\p{L}\p{M}])"
_LOWERCASE_PATTERN = r"(?:(?![A-Z])[\p{L}\p{M}])"
_CASED_WORD_PATTERN = (
    rf"{_WORD_PREFIX_PATTERN}(?:{_UPPERCASE_PATTERN}*{_LOWERCASE_PATTERN}+"
    rf"|{_UPPERCASE_PATTERN}+{_LOWERCASE_PATTERN}*)"
)


def _build_word_pattern(letter_class: str, max_digit_count: int) -> str:
    symbol_pattern = rf" ?[^\s{letter_class}\p{{N}}]+[\r\n]*"
    word_pattern = rf"{_CONTRACTION_PATTERN}|{_WORD_PREFIX_PATTERN}[{letter_class}]+"
    return rf"{word_pattern}|\p{{N}}{{1,{max_digit_count}}}|{symbol_pattern}|{_WHITESPACE_PATTERN}"


def _build_ascii_cased_pattern(suffix_pattern: str, max_digit_count: int) -> str:
    symbol_pattern = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
    word_pattern = _CASED_WORD_PATTERN + suffix_pattern
    return rf"{word_pattern}|\p{{N}}{{1,{max_digit_count}}}|{symbol_pattern}|{_WHITESPACE_PATTERN}"


def build_unicode_cased_pattern(
    suffix_pattern: str,
    digit_pattern: str,
    exclusion_class: str = "",
    extra_trailing_characters: str = "/",
) -> str:
    """Return a pattern that splits words by the case of all Unicode letters, not only ASCII."""
    uppercase_class = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{exclusion_class}]"
    lowercase_class = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{exclusion_class}]"
    word_pattern = (
        f"{_WORD_PREFIX_PATTERN}{uppercase_class}*{lowercase_class}+{suffix_pattern}"
        f"|{_WORD_PREFIX_PATTERN}{uppercase_class}+{lowercase_class}*{suffix_pattern}"
    )
    symbol_pattern = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{extra_trailing_characters}]*"
    return f"{word_pattern}|{digit_pattern}|{symbol_pattern}|{_WHITESPACE_PATTERN}"


_LLAMA3_PATTERN = _build_word_pattern(r"\p{L}", 3)
_QWEN2_PATTERN = _build_word_pattern(r"\p{L}", 1)
_O200K_PATTERN = _build_ascii_cased_pattern(f"(?:{_CONTRACTION_PATTERN})?", 3)

# The DeepSeek patterns must equal those in its tokenizer.json, because the converter identifies the
# pre-tokenizer by comparing them.
_CASED_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134"
    "\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee"
    "\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f"
    "\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_IDEOGRAPH_PATTERN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_LLM_PATTERNS = (
    "[\r\n]",
    rf"\s?[{_CASED_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _IDEOGRAPH_PATTERN,
    r"\p{N}+",
)
_HAN_AND_KANA_PATTERN = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_DEEPSEEK_V3_PATTERNS = (
    r"\p{N}{1,3}",
    _HAN_AND_KANA_PATTERN,
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_WHITESPACE_PATTERN}",
)
_YOUTU_PATTERNS = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c"
    f"\u3001-\u303f\ufe30-\ufe4f]+|[\u3105-\u312f]+|{_HAN_AND_KANA_PATTERN}",
    build_unicode_cased_pattern(CASE_INSENSITIVE_CONTRACTION_PATTERN + "?", r"\p{N}"),
)
_KIMI_PATTERN = r"[\p{Han}]+|" + build_unicode_cased_pattern(
    CASE_INSENSITIVE_CONTRACTION_PATTERN + "?", r"\p{N}{1,3}", r"&&[^\p{Han}]", ""
)
_BLOOM_PATTERN = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"

_PRE_TOKENIZER_GROUPS = {
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0 jina-v5-nano": PreTokenizer(
        (_LLAMA3_PATTERN,), True, True
    ),
    "glm4 glm5": PreTokenizer((_LLAMA3_PATTERN,), True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_LLAMA3_PATTERN,)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez solar-open hunyuan kormo f2llmv2": PreTokenizer(
        (_QWEN2_PATTERN,)
    ),
    "qwen35": PreTokenizer((_build_word_pattern(r"\p{L}\p{M}", 1),)),
    "minicpm5": PreTokenizer((r"\p{N}{1,3}", _LLAMA3_PATTERN), True),
    "smollm refact starcoder command-r codeshell exaone minerva-7b mellum2": PreTokenizer(
        (r"\p{N}", _GPT2_PATTERN)
    ),
    "gpt-2 phi-2 mpt olmo granite-docling gigachat a.x-4.0 mellum trillion roberta-bpe modern-bert "
    "jina-v1-en jina-v2-code jina-v2-de jina-v2-es jina-de jina-es": PreTokenizer((_GPT2_PATTERN,)),
    "tekken pixtral": PreTokenizer((_build_ascii_cased_pattern("", 1),), True, True),
    "gpt-4o llama4 kanana2 minimax-m2": PreTokenizer((_O200K_PATTERN,)),
    "granite-embed-multi-97m": PreTokenizer((_O200K_PATTERN,), True),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM_PATTERNS),
    "deepseek-coder": PreTokenizer(
        ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _IDEOGRAPH_PATTERN, r"\p{N}")
    ),
    "deepseek-v3 joyai-llm hunyuan-dense": PreTokenizer(_DEEPSEEK_V3_PATTERNS),
    "kimi-k2": PreTokenizer((_KIMI_PATTERN,)),
    "youtu": PreTokenizer(_YOUTU_PATTERNS, True),
    "bloom poro-chat": PreTokenizer((_BLOOM_PATTERN,)),
    "viking": PreTokenizer((_BLOOM_PATTERN, r"\p{N}")),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2_PATTERN, "[0-9]{3}")),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2_PATTERN, r"\p{N}+", "[0-9]{3}")),
}
PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in _PRE_TOKENIZER_GROUPS.items()
    for name in names.split()
}
# Keyed by the SHA-256 prefix of the merges of the vocabularies in llama.cpp's `models/` directory.
_NAMES_BY_MERGES_DIGEST = {
    "1101bfa1f9e8faaa": "command-r",
    "3c86e94c54c92cfe": "deepseek-coder",
    "cb5bed793622288a": "deepseek-llm",
    "26a620e10c7991c8": "falcon",
    "04e3597d7996f292": "gpt-2",
    "0cd100e0ab7dbd83": "llama-bpe",
    "0a1f07b1d32153dc": "mpt",
    "bbeef245f0b03a96": "qwen2",
    "da302fc35c8c3284": "refact",
    "8715d8d6d92d1b0c": "starcoder",
}


def find_pre_tokenizer(name: str, merges: list[str]) -> PreTokenizer:
    """Return the pre-tokenizer `name`. For "" or "default", try to infer the name from `merges`."""
    if name in ("", "default"):
        digest = hashlib.sha256("\n".join(merges).encode(errors="replace")).hexdigest()
        name = _NAMES_BY_MERGES_DIGEST.get(digest[:16], name)
    if not name:
        raise FormatError(
            "the file does not name its pre-tokenizer (tokenizer.ggml.pre), and its vocabulary "
            "does not identify one: convert the original model with `quantlane convert`, or add "
            "the name with `gguf-new-metadata --pre-tokenizer NAME INPUT OUTPUT`"
        )
    if name not in PRE_TOKENIZERS:
        raise FormatError(f"the pre-tokenizer {name[:80]!r} (tokenizer.ggml.pre) is not supported")
    return PRE_TOKENIZERS[name]
