"""Incremental detokenization and stop strings."""

import cProfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from text.vocabularies import EOS, EOT, IM_START, make_tokenizer

from quantlane.text import TextStream


def stream_tokens(*tokens, stop=None, extra_ids=()):
    tokenizer, token_ids = make_tokenizer(*tokens)
    return list(TextStream(tokenizer, stop).pieces([*token_ids, *extra_ids]))


def test_multi_byte_character_is_emitted_when_complete():
    tokenizer, token_ids = make_tokenizer(0xF0, 0x9F, 0xA6, 0x99)
    assert list(map(TextStream(tokenizer).push, token_ids)) == ["", "", "", "🦙"]
    assert stream_tokens(0xF0, 0x9F) == ["\ufffd"]


def test_end_of_turn_token_stops_stream():
    tokenizer, [word_id] = make_tokenizer("a")
    token_ids = iter([word_id, IM_START, word_id, EOT, word_id])
    stream = TextStream(tokenizer)
    assert list(stream.pieces(token_ids)) == ["a", "a"]
    assert stream.is_stopped and list(token_ids) == [word_id]


def test_stop_string_truncates_text():
    assert stream_tokens("aE", "N", "Db", stop="END") == ["a"]
    assert stream_tokens("aE", "N", stop="END", extra_ids=[EOS]) == ["a", "EN"]
    assert stream_tokens("aE", "N", stop="END") == ["a", "EN"]
    assert stream_tokens("?\n", "more", stop="\n") == ["?"]
    assert stream_tokens("a", 0xF0, 0x9F, 0xA6, 0x99, "b", stop=["b", "🦙"]) == ["a"]


WORDS = st.text("ab", min_size=1, max_size=4)


@settings(derandomize=True, deadline=None)
@given(st.lists(WORDS, max_size=8), WORDS)
def test_stop_matching_is_independent_of_tokenization(tokens, stop):
    assert "".join(stream_tokens(*tokens, stop=stop)) == "".join(tokens).partition(stop)[0]


@settings(derandomize=True, deadline=None)
@given(st.lists(WORDS, max_size=8), st.lists(WORDS, min_size=2, max_size=4))
def test_first_completed_stop_string_takes_precedence(tokens, stop):
    text = "".join(tokens)
    matches = [(text.index(word) + len(word), text.index(word)) for word in stop if word in text]
    expected = text[: min(matches)[1]] if matches else text
    assert "".join(stream_tokens(*tokens, stop=stop)) == expected


def test_stop_matching_complexity_is_linear():
    tokenizer, [token_id] = make_tokenizer("aaaa")
    stop_strings = ["a" * 250 + str(index) for index in range(8)]

    def count_calls(token_count):
        stream = TextStream(tokenizer, stop_strings)
        with cProfile.Profile() as profile:
            text = "".join(stream.pieces([token_id] * token_count))
        assert text == "aaaa" * token_count
        return sum(entry.callcount for entry in profile.getstats())

    assert count_calls(10_000) < 11 * count_calls(1000)


def test_invalid_stop_strings_raise():
    with pytest.raises(ValueError, match="empty"):
        stream_tokens("a", stop="")
    with pytest.raises(TypeError, match="stop"):
        stream_tokens("a", stop=[1])


def test_stop_string_matches_control_tokens():
    tokenizer, [a_id, user_id] = make_tokenizer("a", "user")

    def decode_until(stop):
        return "".join(
            TextStream(tokenizer, stop).pieces([a_id, IM_START, a_id, IM_START, user_id, a_id])
        )

    assert decode_until("<|im_start|>") == "a"
    assert decode_until("<|im_start|>user") == "aa"
    assert decode_until(["a<|im_start|>u", "<s>"]) == "a"
    assert decode_until(["im_start", "|", "<|im_start|>b"]) == "aausera"
    assert stream_tokens("a", "<|im_", "start|>", "b", stop="<|im_start|>") == ["a"]
