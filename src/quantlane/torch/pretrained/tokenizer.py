"""Converts a GGUF vocabulary to a transformers fast tokenizer."""

import json
import os
from typing import Any

from quantlane.loading import open_model
from quantlane.text import Tokenizer
from quantlane.text.tokenizer.vocabulary import UNKNOWN, Vocabulary


def load_tokenizer(model: str | os.PathLike[str]) -> Any:
    """Load the tokenizer and chat template of `model` as a `PreTrainedTokenizerFast`."""
    import tokenizers
    import transformers

    with open_model(model) as file:
        tokenizer = Tokenizer(file.metadata)
        vocabulary = Vocabulary(file.metadata)
    tokens = vocabulary.tokens
    templates = tokenizer.chat_templates
    backend = tokenizers.Tokenizer.from_str(json.dumps(tokenizer.to_tokenizer_json()))
    template_token_ids = tokenizer.encode("")
    is_bert = tokenizer.has_token_type_ids
    # Special tokens are referenced by id, because their text could collide with "$A" or "$B".
    prefix_ids = list(map(str, tokenizer.prefix_ids))
    suffix_ids = list(map(str, tokenizer.suffix_ids))
    separator_ids = list(map(str, tokenizer.separator_ids))
    second_segment = [f"{name}:{int(is_bert)}" for name in ("$B", *suffix_ids)]
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=[*prefix_ids, "$A", *suffix_ids],
        pair=[*prefix_ids, "$A", *separator_ids, *second_segment] if suffix_ids else None,
        special_tokens=[
            {"id": str(token_id), "ids": [token_id], "tokens": [tokens[token_id]]}
            for token_id in set(template_token_ids)
        ],
    )
    token_types = vocabulary.token_types
    special_token_ids = {
        "bos": tokenizer.bos_id,
        "eos": tokenizer.eos_id,
        "pad": vocabulary.get_token_id("padding"),
        "unk": token_types.index(UNKNOWN) if UNKNOWN in token_types else None,
    }
    if special_token_ids["pad"] is None:
        special_token_ids["pad"] = tokenizer.eos_id
    return transformers.PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=backend,
        chat_template=templates if templates.keys() - {"default"} else tokenizer.chat_template,
        name_or_path=os.fspath(model),
        model_input_names=["input_ids", *["token_type_ids"] * is_bert, "attention_mask"],
        **{
            f"{role}_token": tokens[token_id]
            for role, token_id in special_token_ids.items()
            if token_id is not None
        },
    )
