"""The tasks that a model supports, and the error for an unsupported task."""

from quantlane.errors import QuantlaneError
from quantlane.models.decoder import Decoder

_TASK_METHODS = {
    "generate": "generate() or chat()",
    "embed": "embed()",
    "rerank": "rerank(query, documents)",
}
_EXAMPLE_MODELS = {
    "embed": "an embedding model, such as sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "a reranker, such as cross-encoder/ms-marco-MiniLM-L6-v2",
    "generate": "a language model, such as HuggingFaceTB/SmolLM2-135M-Instruct",
}
_UNSUPPORTED_REASONS = {
    "generate": "is an encoder, and cannot generate",
    "embed": "has no pooling for embeddings",
    "rerank": "has no classifier to rerank with",
}


class Capabilities:
    def __init__(self, decoder: Decoder) -> None:
        pooler = decoder.pooler
        tasks = ["generate"] if decoder.is_causal else []
        if pooler and pooler.pooling:
            tasks.append("rerank" if pooler.labels else "embed")
        self.tasks = frozenset(tasks)
        self.supports_pooling_override = pooler is not None and not pooler.labels

    def require_task(self, task: str) -> None:
        if task in self.tasks:
            return
        suggestions = [
            f"call {_TASK_METHODS[supported_task]}" for supported_task in sorted(self.tasks)
        ]
        if task != "rerank" and self.supports_pooling_override and "embed" not in self.tasks:
            suggestions.insert(0, "call embed(texts, pooling='mean'), or with 'cls' or 'last'")
        suggestions.append(f"load {_EXAMPLE_MODELS[task]}")
        raise QuantlaneError(
            f"this model {_UNSUPPORTED_REASONS[task]}: {', or '.join(suggestions)}"
        )
