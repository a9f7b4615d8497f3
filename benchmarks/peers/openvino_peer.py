"""OpenVINO GenAI with int8 weights: plain, with a draft model, and with prompt lookup."""

import time
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

from benchmarks.common import Run

# Each has a pipeline, and options for `generate`.
SETTINGS: dict[str, tuple[str, dict[str, Any]]] = {
    "plain": ("paged", {}),
    "plain without paged attention": ("stateful", {}),
    "lookup of 3": ("lookup", {"num_assistant_tokens": 3, "max_ngram_size": 3}),
    **{f"{count} drafts": ("drafted", {"num_assistant_tokens": count}) for count in (1, 2, 3, 5)},
    **{f"drafts while p >= {p}": ("drafted", {"assistant_confidence_threshold": p}) for p in (0.4, 0.7)},
}


class _Clock(genai.StreamerBase):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[tuple[float, int]] = []

    def write(self, tokens: int | list[int]) -> Any:
        self.steps.append((time.perf_counter(), np.size(tokens)))
        return genai.StreamingStatus.RUNNING

    def end(self) -> None:
        pass


class Runner:
    def __init__(self, threads: int, target: Path, draft: Path) -> None:
        self._target, self._draft = target, draft
        self._threads = {"INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}
        self._pipeline = lru_cache(maxsize=2)(self._open)

    def answer(self, setting: str, prompt: list[int], tokens: int, cold: bool) -> Run:
        kind, options = SETTINGS[setting]
        pipeline, clock = self._pipeline(kind), _Clock()
        config = pipeline.get_generation_config()
        config.update_generation_config(max_new_tokens=tokens, do_sample=False, **options)
        start = time.perf_counter()
        (output,) = pipeline.generate(openvino.Tensor(np.array([prompt])), config, clock).tokens
        (first, _), (last, _) = clock.steps[0], clock.steps[-1]
        return Run(output, sum(count for _, count in clock.steps[1:]), last - first, first - start)

    def _open(self, kind: str) -> Any:
        scheduler = genai.SchedulerConfig()  # with no prefix cache, so that every prompt is read
        scheduler.max_num_batched_tokens = 2048
        options = {"ATTENTION_BACKEND": "SDPA"} if kind == "stateful" else {"scheduler_config": scheduler}
        if kind == "drafted":
            options["draft_model"] = genai.draft_model(self._draft, "CPU", **self._threads)
        if kind == "lookup":
            options["prompt_lookup"] = True
        pipeline = genai.LLMPipeline(self._target, "CPU", **self._threads, **options)
        warm_up = next(options for of_kind, options in SETTINGS.values() if of_kind == kind)
        pipeline.generate(openvino.Tensor(np.arange(100, 164)[None]), max_new_tokens=8, **warm_up)
        return pipeline
