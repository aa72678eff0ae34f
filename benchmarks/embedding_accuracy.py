"""Compare published embedding models and a reranker at Q8_0 with sentence-transformers in f32.

The inputs are the paragraphs and sentences of docs/architecture.md, plus multilingual and empty
strings.
"""

import argparse
import re
from pathlib import Path

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

import quantlane as ql

EMBEDDING_MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
)
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How does a kernel run on a GPU?"
EDGE_CASE_TEXTS = [
    "",
    "Où est la bibliothèque ?",
    "今天天气很好。",
    "Привет, мир!",
    "नमस्ते दुनिया",
    "🦙 \uff21",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    document = (Path(__file__).parents[1] / "docs/architecture.md").read_text("utf-8")
    texts = [*EDGE_CASE_TEXTS, document, *document.split("\n\n"), *re.split(r"(?<=\.)\s", document)]
    for model_name in EMBEDDING_MODELS:
        reference_model = SentenceTransformer(str(ql.files.locate(model_name)), device="cpu")
        embeddings = ql.load_model(model_name, device).embed(texts, truncate=True)
        cosines = np.sum(
            embeddings * reference_model.encode(texts, normalize_embeddings=True), axis=1
        )
        print(f"{model_name}: mean cosine {cosines.mean():.5f}, min {cosines.min():.5f}")
    reference_model = CrossEncoder(str(ql.files.locate(RERANKER)), device="cpu")
    expected = reference_model.predict([(QUERY, text) for text in texts])
    scores = ql.load_model(RERANKER, device).rerank(QUERY, texts, truncate=True)
    print(
        f"{RERANKER}: correlation {np.corrcoef(scores, expected)[0, 1]:.5f}, "
        f"differences up to {abs(scores - expected).max():.2f} in a range of {np.ptp(expected):.1f}"
    )


if __name__ == "__main__":
    main()
