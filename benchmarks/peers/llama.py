"""A llama.cpp model wrapper, configured and timed like llama-bench.

with Llama("model.gguf", threads=2, context=640, repack_weights=True) as model:
    prompt_speed = 512 / model.time_prompt(512)
    generation_speed = 128 / model.time_generation(128, depth=512)
"""

import ctypes
import os
import time
from collections.abc import Iterable, Sequence
from typing import Any, Self

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from peers.ggml import log_errors_only

_BATCH_SIZE = 2048
_MICRO_BATCH_SIZE = 512


class Llama:
    """A GGUF model loaded in llama.cpp, with flash attention where supported.

    `repack_weights` enables the fastest kernels. It is off by default because llama.cpp then
    aborts on latent attention with AMX.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        threads: int = 1,
        context: int = 2048,
        sequence_count: int = 1,
        cache_format: str = "F16",
        repack_weights: bool = False,
    ):
        llama_cpp.llama_log_set(ctypes.cast(log_errors_only, llama_cpp.llama_log_callback), None)
        llama_cpp.llama_backend_init()
        model_options = llama_cpp.llama_model_default_params()
        model_options.use_extra_bufts = repack_weights
        self._model: Any = llama_cpp.llama_model_load_from_file(os.fsencode(path), model_options)
        if not self._model:
            raise ValueError(f"llama.cpp cannot load {path}")
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = context
        options.n_batch = _BATCH_SIZE
        options.n_ubatch = _MICRO_BATCH_SIZE
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO
        options.swa_full = False
        options.n_seq_max = sequence_count
        options.type_k = options.type_v = getattr(llama_cpp, f"GGML_TYPE_{cache_format}")
        self._context: Any = llama_cpp.llama_init_from_model(self._model, options)
        if not self._context:
            llama_cpp.llama_model_free(self._model)
            raise ValueError(f"llama.cpp cannot create a context of {context} tokens for {path}")
        self._vocab: Any = llama_cpp.llama_model_get_vocab(self._model)
        self.vocab_size: int = llama_cpp.llama_vocab_n_tokens(self._vocab)
        self._batch = llama_cpp.llama_batch_init(_BATCH_SIZE, 0, 1)
        self._position = 0
        self._sequence_count = sequence_count
        self._saved_states: dict[int, ctypes.Array[ctypes.c_uint8]] = {}
        self._rng = np.random.default_rng(0)

    def tokenize(
        self, text: str, add_special: bool = True, parse_special: bool = True
    ) -> list[int]:
        data = text.encode()
        ids = (llama_cpp.llama_token * (len(data) * 3 + 8))()
        token_count = llama_cpp.llama_tokenize(
            self._vocab, data, len(data), ids, len(ids), add_special, parse_special
        )
        return list(ids[:token_count])

    def is_eog_token(self, token: int) -> bool:
        return bool(llama_cpp.llama_vocab_is_eog(self._vocab, token))

    def logits(
        self, token_ids: Iterable[int], chunk_size: int = _MICRO_BATCH_SIZE
    ) -> NDArray[np.float32]:
        """Return `[tokens, vocab_size]` logits from an empty context, `chunk_size` per step."""
        tokens = [int(token) for token in token_ids]
        chunk_size = min(chunk_size, _BATCH_SIZE)
        logits = np.empty((len(tokens), self.vocab_size), np.float32)
        self._reset_context(0)
        for start in range(0, len(tokens), chunk_size):
            self._decode(tokens[start : start + chunk_size], all_logits=True)
            rows = logits[start : start + chunk_size]
            ctypes.memmove(rows.ctypes.data, llama_cpp.llama_get_logits(self._context), rows.nbytes)
        return logits

    def time_prompt(self, token_count: int, depth: int = 0) -> float:
        """Warm up, then return the seconds to prefill random tokens at context length `depth`."""
        return self._time_tokens(token_count, depth, chunk_size=_BATCH_SIZE)

    def time_generation(self, token_count: int, depth: int = 0) -> float:
        """Return the seconds to decode random tokens at context length `depth`, unsampled."""
        return self._time_tokens(token_count, depth, chunk_size=1)

    def measure_batch_speed(self, prompt_length: int, output_length: int) -> float:
        """Return the total decode tokens/s of all sequences, each with a separate prompt."""
        self._reset_context(0)
        for sequence_id in range(self._sequence_count):
            self._position = 0
            self._decode(self._generate_tokens(prompt_length), sequence_id=sequence_id)
        start_time = time.perf_counter()
        for position in range(prompt_length, prompt_length + output_length):
            token_ids = self._generate_tokens(self._sequence_count)
            self._decode_batch(
                [
                    (token, position, sequence_id, True)
                    for sequence_id, token in enumerate(token_ids)
                ]
            )
        return self._sequence_count * output_length / (time.perf_counter() - start_time)

    def close(self) -> None:
        if self._context:
            llama_cpp.llama_batch_free(self._batch)
            llama_cpp.llama_free(self._context)
            llama_cpp.llama_model_free(self._model)
            self._context = self._model = self._vocab = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _time_tokens(self, token_count: int, depth: int, chunk_size: int) -> float:
        self._reset_context(depth)
        start_time = time.perf_counter()
        self._decode_random_tokens(token_count, chunk_size)
        return time.perf_counter() - start_time

    def _generate_tokens(self, token_count: int) -> list[int]:
        return self._rng.integers(self.vocab_size, size=token_count).tolist()

    def _decode_random_tokens(self, token_count: int, chunk_size: int) -> None:
        tokens = self._generate_tokens(token_count)
        for start in range(0, token_count, chunk_size):
            self._decode(tokens[start : start + chunk_size])

    def _reset_context(self, depth: int) -> None:
        """Reset the context to `depth` tokens, which are prefilled once and then restored."""
        if not self._context:
            raise ValueError("the model is closed")
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        self._position = 0
        if depth in self._saved_states:
            state = self._saved_states[depth]
            if not llama_cpp.llama_state_seq_set_data(self._context, state, len(state), 0):
                raise RuntimeError("llama.cpp failed to restore its context")
            self._position = depth
        elif depth:
            self._decode_random_tokens(depth, _BATCH_SIZE)
            state = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(self._context, 0))()
            llama_cpp.llama_state_seq_get_data(self._context, state, len(state), 0)
            self._saved_states = {depth: state}

    def _decode(
        self, tokens: Sequence[int], all_logits: bool = False, sequence_id: int = 0
    ) -> None:
        end = self._position + len(tokens)
        positioned_tokens = enumerate(tokens, self._position)
        self._decode_batch(
            [
                (token, position, sequence_id, all_logits or position == end - 1)
                for position, token in positioned_tokens
            ]
        )
        self._position = end

    def _decode_batch(self, rows: Sequence[tuple[int, int, int, bool]]) -> None:
        """Decode one batch of (token, position, sequence_id, needs_logits) rows."""
        batch = self._batch
        batch.n_tokens = len(rows)
        for i, row in enumerate(rows):
            batch.token[i], batch.pos[i], batch.seq_id[i][0], batch.logits[i] = row
            batch.n_seq_id[i] = 1
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama.cpp failed to decode (status {status}; 1 is a full context)")
        llama_cpp.llama_synchronize(self._context)
