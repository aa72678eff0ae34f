"""Embeddings and reranker scores from llama.cpp, batched as llama-server batches them."""

import ctypes
import os

import llama_cpp
import numpy as np

from peers.llama import Llama


class LlamaPooling(Llama):
    """A pooling model. `batch` is the maximum token count per step, and therefore per text."""

    def __init__(self, path: str | os.PathLike[str], *, threads: int = 1, batch: int = 512):
        super().__init__(path, threads=threads, context=batch, repack_weights=True)
        llama_cpp.llama_free(self._context)
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = options.n_ubatch = self._max_token_count = batch
        options.n_threads = options.n_threads_batch = threads
        options.n_seq_max = self._sequence_count = 64
        options.embeddings = options.kv_unified = True
        self._context = llama_cpp.llama_init_from_model(self._model, options)
        is_reranker = (
            llama_cpp.llama_pooling_type(self._context) == llama_cpp.LLAMA_POOLING_TYPE_RANK
        )
        get_output_size = (
            llama_cpp.llama_model_n_cls_out if is_reranker else llama_cpp.llama_model_n_embd_out
        )
        self._output_size = get_output_size(self._model)

    def embed(self, texts: list[str]) -> np.ndarray:
        vectors = self.compute_pooled_outputs([self.tokenize(text) for text in texts])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def compute_pooled_outputs(self, texts: list[list[int]]) -> np.ndarray:
        batches = [[]]
        token_count = 0
        for token_ids in texts:
            if (
                token_count + len(token_ids) > self._max_token_count
                or len(batches[-1]) == self._sequence_count
            ):
                batches.append([])
                token_count = 0
            batches[-1].append(token_ids)
            token_count += len(token_ids)
        return np.concatenate([self._encode_batch(batch) for batch in batches])

    def _encode_batch(self, texts: list[list[int]]) -> np.ndarray:
        batch = self._batch
        token_index = 0
        for sequence_id, token_ids in enumerate(texts):
            for position, token in enumerate(token_ids):
                batch.token[token_index] = token
                batch.pos[token_index] = position
                batch.logits[token_index] = True
                batch.n_seq_id[token_index] = 1
                batch.seq_id[token_index][0] = sequence_id
                token_index += 1
        batch.n_tokens = token_index
        self._reset_context(0)
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama.cpp failed to decode (status {status})")
        results = np.empty((len(texts), self._output_size), np.float32)
        for sequence_id, result in enumerate(results):
            pointer = llama_cpp.llama_get_embeddings_seq(self._context, sequence_id)
            ctypes.memmove(result.ctypes.data, pointer, result.nbytes)
        return results
