"""Models that generate a fixed token sequence, which the test specifies."""

import numpy as np
from edited_models import EditedModel
from gguf import TokenType
from tiny_models import get_tiny_model


def write_scripted_model(path, token_texts, template=None, control_tokens=()):
    """Write a model whose greedy completion of any prompt is `token_texts` followed by EOS.

    The texts must be distinct. Each becomes one token, a control token if in `control_tokens`.
    """
    model = EditedModel(get_tiny_model("qwen2").to_gguf())
    tokens = model.metadata["tokenizer.ggml.tokens"]
    token_types = model.metadata["tokenizer.ggml.token_type"]
    token_ids = list(range(len(tokens) - len(token_texts), len(tokens)))
    for token_id, text in zip(token_ids, token_texts):
        tokens[token_id] = text
        token_types[token_id] = (
            TokenType.CONTROL.value if text in control_tokens else TokenType.USER_DEFINED.value
        )
    if template:
        model.metadata["tokenizer.chat_template"] = template
    for name, tensor in model.tensors.items():
        model.tensors[name] = np.full_like(tensor, "norm" in name)
    embeddings = model.tensors["token_embd.weight"]
    output = model.tensors["output.weight"]
    embeddings[:, 0] = 1
    embeddings[token_ids] = np.eye(embeddings.shape[1])[1 : len(token_ids) + 1]
    output[
        [*token_ids, model.metadata["tokenizer.ggml.eos_token_id"]], range(len(token_ids) + 1)
    ] = 3
    return model.write(path)
