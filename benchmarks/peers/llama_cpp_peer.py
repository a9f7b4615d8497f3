"""llama.cpp through its C API, which llama-cpp-python compiles for this CPU.

That package's own loop has no draft model, so the chain of drafts is driven from here, with the two
settings that llama.cpp's programs have: a greatest length and a least probability.
"""

import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from llama_cpp._logger import set_verbose
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from benchmarks.common import Run

_END_TOKEN = 2  # SmolLM2's
_CONTEXT = 2048


class Setting(NamedTuple):
    flash_attention: bool = True
    drafts: int = 0
    least_probability: float = 0.0
    lookup: int = 0


SETTINGS = {
    "plain": Setting(),
    "plain without flash attention": Setting(False),
    "lookup of 3": Setting(lookup=3),
    **{
        f"{drafts} drafts, p >= {least}{'' if flash else ', without flash attention'}": Setting(
            flash, drafts, least
        )
        for flash, drafts, least in (
            (True, 3, 0.0),
            (True, 3, 0.5),
            (True, 16, 0.75),
            (False, 3, 0.0),
            (False, 3, 0.5),
            (False, 7, 0.6),
        )
    },
}


class _Context:
    def __init__(self, model: Any, threads: int, flash_attention: bool) -> None:
        parameters = llama_cpp.llama_context_default_params()
        parameters.n_ctx = parameters.n_batch = _CONTEXT
        parameters.n_threads = parameters.n_threads_batch = threads
        parameters.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(model, parameters)
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._batch = llama_cpp.llama_batch_init(_CONTEXT, 0, 1)
        self.tokens: list[int] = []

    def logits(self, tokens: Sequence[int], wanted: int) -> list[Any]:
        """For the last `wanted` of these tokens. Whatever is cached of the rest is reused."""
        known = min(len(self.tokens), len(tokens) - wanted)
        while self.tokens[:known] != tokens[:known]:
            known -= 1
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, known, -1)
        batch, count = self._batch, len(tokens) - known
        batch.n_tokens = count
        for row in range(count):
            batch.token[row], batch.pos[row], batch.logits[row] = (
                tokens[known + row],
                known + row,
                row >= count - wanted,
            )
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")
        self.tokens = list(tokens)
        rows = (llama_cpp.llama_get_logits_ith(self._context, row) for row in range(count - wanted, count))
        return [np.ctypeslib.as_array(row, (self._vocab_size,)) for row in rows]


class Runner:
    def __init__(self, threads: int, target: Path, draft: Path) -> None:
        set_verbose(False)
        llama_cpp.llama_backend_init()
        parameters = llama_cpp.llama_model_default_params()
        models = {
            path: llama_cpp.llama_model_load_from_file(bytes(path), parameters) for path in (target, draft)
        }
        self._contexts = cache(
            lambda flash: [_Context(models[path], threads, flash) for path in (target, draft)]
        )

    def answer(self, name: str, prompt: list[int], tokens: int, cold: bool) -> Run:
        setting = SETTINGS[name]
        target, draft = self._contexts(setting.flash_attention)
        if cold:
            target.tokens = []
        start = time.perf_counter()
        text = [*prompt, int(target.logits(prompt, 1)[0].argmax())]
        if setting.drafts:
            draft.logits(prompt, 1)
        first = time.perf_counter()
        while text[-1] != _END_TOKEN and (left := len(prompt) + tokens - len(text)):
            drafts = _draft(draft, text, setting)[: left - 1]
            for row, guess in zip(
                target.logits(text + drafts, len(drafts) + 1), [*drafts, None], strict=True
            ):
                text.append(int(row.argmax()))
                if text[-1] != guess or guess == _END_TOKEN:
                    break
        output = text[len(prompt) :]
        return Run(output, len(output) - 1, time.perf_counter() - first, first - start)


def _draft(model: _Context, text: list[int], setting: Setting) -> list[int]:
    if setting.lookup:
        return list(
            LlamaPromptLookupDecoding(num_pred_tokens=setting.lookup)(np.array(text, np.intc)).tolist()
        )
    drafts: list[int] = []
    while len(drafts) < setting.drafts:
        (logits,) = model.logits(text + drafts, 1)
        best = int(logits.argmax())
        if 1 / np.exp(logits[logits > logits[best] - 6] - logits[best]).sum() < setting.least_probability:
            break
        drafts.append(best)
    return drafts
