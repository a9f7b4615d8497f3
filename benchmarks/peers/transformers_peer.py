"""transformers' own `generate`: plain, with an assistant model, and with prompt lookup."""

import time
from typing import Any

import torch
import transformers

from benchmarks.common import Run

# bf16 is slow on CPUs that cannot multiply it, so the same weights are also tried widened to float32.
SETTINGS = {
    f"{way}, {dtype}": (way, dtype)
    for dtype in ("bfloat16", "float32")
    for way in ("plain", "assistant", "assistant with 3 drafts", "prompt lookup of 3", "prompt lookup of 10")
}


class _Clock:
    """A streamer. It is handed the prompt, then each step's tokens."""

    def __init__(self) -> None:
        self.steps: list[tuple[float, int]] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.steps.append((time.perf_counter(), tokens.numel()))

    def end(self) -> None:
        pass


class Runner:
    def __init__(self, threads: int, target: str, draft: str) -> None:
        torch.set_num_threads(threads)
        transformers.logging.set_verbosity_error()
        self._names = (target, draft)
        self._models: dict[str, list[Any]] = {}

    def answer(self, setting: str, prompt: list[int], tokens: int, cold: bool) -> Run:
        way, dtype = SETTINGS[setting]
        if dtype not in self._models:
            self._models.clear()  # both types at once would take 11 GB
            load = transformers.AutoModelForCausalLM.from_pretrained
            self._models[dtype] = [load(name, dtype=dtype) for name in self._names]
        target, draft = self._models[dtype]
        options: dict[str, Any] = {}
        if way.startswith("assistant"):
            draft.generation_config.num_assistant_tokens = 20 if way == "assistant" else 3
            options["assistant_model"] = draft
        elif way.startswith("prompt lookup"):
            options["prompt_lookup_num_tokens"] = int(way.split()[-1])
        clock, ids = _Clock(), torch.tensor([prompt])
        start = time.perf_counter()
        output = target.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=tokens,
            streamer=clock,
            **options,
        )
        (first, _), (last, _) = clock.steps[1], clock.steps[-1]
        decoded = sum(count for _, count in clock.steps[2:])
        return Run(output[0, len(prompt) :].tolist(), decoded, last - first, first - start)
