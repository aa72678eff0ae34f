"""`reasoning_budget` forces the end of the reasoning, and generation continues."""

import re

import pytest
from edited_models import EditedModel
from scripted_models import write_scripted_model
from tiny_models import CHAT_TEMPLATE, get_tiny_model

import quantlane as ql
from quantlane.cli import main
from quantlane.engine.spec_decode.policy import StepCost

MESSAGES = [("user", "Hi")]
REASONING_CHUNKS = ["One,", " two,", " three."]
CHANNEL_TOKENS = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|return|>", "<|call|>"]


def load_scripted_model(directory, token_texts, template, control_tokens=()):
    path = write_scripted_model(directory / "model.gguf", token_texts, template, control_tokens)
    return ql.load_model(path, "cpu", 512, "exact")


def load_open_block_model(**options):
    """Load a random model whose prompt opens the block. Its end delimiter is several tokens."""
    model = ql.load_model(get_tiny_model("qwen2").to_gguf(), "cpu", 512, "exact", **options)
    model.template = CHAT_TEMPLATE + "{# </think> #}<think>\n"
    assert len(model.tokenizer.encode_continuation("</think>")) > 1
    return model


def get_token_id(model, text):
    [token_id] = model.tokenizer.encode_continuation(text)
    return token_id


@pytest.fixture(scope="module")
def open_block_model():
    return load_open_block_model()


@pytest.mark.parametrize("is_control", [False, True])
@pytest.mark.parametrize("delimiters", [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
def test_reasoning_ends_at_budget_and_content_follows(delimiters, is_control, tmp_path):
    token_texts = [delimiters[0], *REASONING_CHUNKS, delimiters[1], "It", " is", " so."]
    template = f"{{# {delimiters} #}}{CHAT_TEMPLATE}"
    model = load_scripted_model(tmp_path, token_texts, template, delimiters * is_control)
    for budget in 0, 1, 2, 3, 4, 5, 100:
        for options in {}, {"regex": r"It is so\."}:
            completion = model.chat(MESSAGES, 20, reasoning_budget=budget, **options).result()
            assert completion.reasoning == "".join(REASONING_CHUNKS[:budget])
            assert (completion.content, completion.finish_reason) == ("It is so.", "stop")
            assert completion.usage.reasoning_tokens == min(budget, 3) + 2


def test_start_delimiter_inside_content_is_not_limited(tmp_path):
    token_texts = ["Write ", "<think>", *REASONING_CHUNKS, "</think>"]
    model = load_scripted_model(tmp_path, token_texts, "{# </think> #}" + CHAT_TEMPLATE)
    assert model.chat(MESSAGES, 20, reasoning_budget=1).result().content == "".join(token_texts)


def test_partial_end_delimiter_is_completed(tmp_path):
    token_texts = ["<think>", "One.", "</thi", "nk>", "Done."]
    model = load_scripted_model(tmp_path, token_texts, "{# </think> #}" + CHAT_TEMPLATE)
    completion = model.chat(MESSAGES, 20, reasoning_budget=2).result()
    assert (completion.reasoning, completion.content) == ("One.", "Done.")


@pytest.mark.parametrize("budget", [0, 1, 7, 40])
def test_multi_token_delimiter_closes_block_opened_by_prompt(budget, open_block_model):
    logit_bias = {get_token_id(open_block_model, "a"): 100}
    options = {"reasoning_budget": budget, "logit_bias": logit_bias}
    completion = open_block_model.chat(MESSAGES, 60, **options).result()
    assert re.fullmatch("a" * budget + "</think>a+", completion.text)
    assert completion.reasoning == "a" * budget


def test_budget_does_not_change_earlier_tokens(open_block_model):
    baseline = open_block_model.chat(MESSAGES, 60).result()
    [completion] = open_block_model.chat_batch([MESSAGES], 60, reasoning_budget=30)
    assert completion.token_ids[:30] == baseline.token_ids[:30]
    assert "</think>" in open_block_model.tokenizer.decode(completion.token_ids[30:41])


@pytest.mark.parametrize("options", [{}, {"regex": "[0-9]{3}"}], ids=str)
def test_utf8_character_is_completed_before_delimiter(options, open_block_model):
    lead_id, continuation_id = open_block_model.tokenizer.encode_continuation("Ѣ")
    options = options | {"logit_bias": {lead_id: 100, continuation_id: 90}}
    generation = open_block_model.chat(
        MESSAGES, 20, reasoning_budget=1, presence_penalty=200, **options
    )
    assert generation.result().text.startswith("Ѣ</think>")


@pytest.mark.parametrize("seed", range(4))
def test_grammar_applies_after_forced_delimiter(seed, open_block_model):
    options = {"temperature": 1.5, "seed": seed, "reasoning_budget": 5}
    completion = open_block_model.chat(MESSAGES, 60, regex="[0-9]{3}", **options).result()
    assert re.fullmatch("[0-9]{3}", completion.content) and completion.finish_reason == "stop"
    tools = [{"type": "function", "function": {"name": "f"}}]
    generation = open_block_model.chat(MESSAGES, 200, tools=tools, tool_choice="f", **options)
    assert [tool_call.name for tool_call in generation.result().tool_calls] == ["f"]


def test_speculative_decoding_preserves_budget(open_block_model, monkeypatch):
    monkeypatch.setattr(StepCost, "estimate_cost", lambda *_: StepCost(0.03, 0))
    model = load_open_block_model(draft="ngram")
    logit_bias = {get_token_id(model, "a"): 100}
    for budget in range(30, 40):
        for constraint in {}, {"regex": "a{9}"}:
            options = {"reasoning_budget": budget, "logit_bias": logit_bias} | constraint
            expected = open_block_model.chat(MESSAGES, 70, **options).result()
            completion = model.chat(MESSAGES, 70, **options).result()
            assert completion.reasoning == "a" * budget
            assert completion.token_ids == expected.token_ids
            assert completion.usage.accepted_tokens > 0


def test_analysis_channel_is_closed_and_cannot_reopen(tmp_path):
    # After each message, this model prefers the analysis channel to the final channel.
    token_texts = ["<|channel|>", "analysis", "<|message|>", *REASONING_CHUNKS]
    token_texts += ["<|end|>", "<|start|>", "assistant", "final", "<|return|>", "<|call|>"]
    template = "{# <|channel|>analysis #}" + CHAT_TEMPLATE
    path = write_scripted_model(tmp_path / "script.gguf", token_texts, template, CHANNEL_TOKENS)
    edited_model = EditedModel(path)
    tokens = edited_model.metadata["tokenizer.ggml.tokens"]
    output_weight = edited_model.tensors["output.weight"]
    for previous_text, next_text, logit in [
        ("assistant", "<|channel|>", 4),
        ("<|channel|>", "final", 2),
        ("final", "<|message|>", 4),
    ]:
        output_weight[tokens.index(next_text, -12), token_texts.index(previous_text) + 1] = logit
    model = ql.load_model(edited_model.write(tmp_path / "model.gguf"), "cpu", 512, "exact")
    assert model.chat(MESSAGES, 40).result().content == ""
    for options in {}, {"regex": r"One, two, three\."}:
        completion = model.chat(MESSAGES, 13, reasoning_budget=1, **options).result()
        assert (completion.reasoning, completion.content) == ("One,", "One, two, three.")


def test_final_channel_after_unclosed_analysis_is_not_limited(tmp_path):
    template = "{# <|channel|>analysis #}" + CHAT_TEMPLATE + "<|channel|>analysis<|message|> "
    token_texts = ["Hm.", "<|channel|>", "final", "<|message|>", *REASONING_CHUNKS]
    token_texts += ["<|return|>", "<|call|>", "<|end|>", "<|start|>"]
    model = load_scripted_model(tmp_path, token_texts, template, CHANNEL_TOKENS)
    assert list(model.chat(MESSAGES, 20, reasoning_budget=3)) == list(model.chat(MESSAGES, 20))


def test_budget_has_no_effect_without_reasoning_format():
    model = ql.load_model(get_tiny_model("qwen2").to_gguf(), "cpu", 512, "exact")
    assert list(model.chat(MESSAGES, 9, reasoning_budget=0)) == list(model.chat(MESSAGES, 9))


@pytest.mark.parametrize("budget", [-1, 1.5, "8"])
def test_invalid_budget_is_rejected(budget, open_block_model):
    with pytest.raises((TypeError, ValueError), match="reasoning_budget"):
        open_block_model.chat(MESSAGES, reasoning_budget=budget)


def test_run_command_applies_budget(tmp_path, capsys, monkeypatch):
    token_texts = ["<think>", *REASONING_CHUNKS, "</think>", "Done."]
    template = "{# </think> #}" + CHAT_TEMPLATE
    path = write_scripted_model(tmp_path / "model.gguf", token_texts, template)
    monkeypatch.setattr("quantlane.cli.run.build_prompt", lambda prompt, *_: prompt)
    arguments = ["run", str(path), "Hi", "--device", "cpu", "--reasoning-budget", "1"]
    with pytest.raises(SystemExit, match="0"):
        main([*arguments, "--precision", "exact"])
    assert capsys.readouterr().out == "<think>One,</think>Done.\n"
    with pytest.raises(SystemExit, match="1"):
        main([*arguments, "--raw"])
    assert "--reasoning-budget needs the chat template" in capsys.readouterr().err
