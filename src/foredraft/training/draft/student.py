"""The draft model in training: transformers' model with frozen weights, and LoRA on its linear layers."""

import math
import random
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from foredraft.backends.torch.pretrained import Pretrained, decoder_of, failing_as
from foredraft.training.draft.texts import LabelledText
from foredraft.training.optimizer import DEPTH, acceptance_by_depth

RANK = 16
_TEACHER_TEMPERATURE = 0.7
# The rate for a width of 576 and up to 20 texts. A wider model, or more steps, lower it. For SmolLM3-3B's
# hour, 2.6 times as much did as well on held-out text.
_LEARNING_RATE, _TUNED_WIDTH, _TUNED_TEXTS = 2.5e-3, 576, 20
_COMMON_TOKENS = 2048  # the lowest ids, which are on the shortlist whatever the texts have
_LEAST_LOGPROB = -5  # a less likely rival does not put its token on the shortlist
_STEP_TOKENS = 256  # a reply of this length has a weight of one


class DraftStudent:
    """A small model that learns through low-rank updates, which take a fraction of its memory and disk."""

    def __init__(self, start: Pretrained, device: torch.device) -> None:
        self._model, self._device = start.load(torch.float32, device).requires_grad_(False), device
        self._output = self._model.get_output_embeddings()
        self._shortlist: torch.Tensor | None = None  # the output layer's rows, while it scores only some
        self._output.forward = self._score
        self.vocab_size, self.width = map(int, self._output.weight.shape)
        self.context_length: int = getattr(start.text, "max_position_embeddings", None) or sys.maxsize
        self.parameters: dict[str, torch.Tensor] = {}
        self._updated = []
        for name, module in decoder_of(self._model).named_modules():
            if isinstance(module, torch.nn.Linear | Conv1D) and module is not self._output:
                outputs, inputs = _matrix_of(module).shape
                down = self.parameters[f"{name}.down"] = (
                    torch.randn(RANK, inputs, device=device) / inputs**0.5
                )
                up = self.parameters[f"{name}.up"] = torch.zeros(outputs, RANK, device=device)
                module.register_forward_hook(partial(_add_update, down, up))
                self._updated.append((module, down, up))

    def output_rows(self, tokens: torch.Tensor) -> torch.Tensor:
        rows: torch.Tensor = self._output.weight[tokens.to(self._device)]
        return rows

    def logits(self, text: LabelledText, shortlist: torch.Tensor | None = None) -> torch.Tensor:
        """The logits for each of the reply's tokens, over the vocabulary or over these `output_rows`."""
        self._shortlist = shortlist
        tokens = torch.tensor([text.prompt + text.reply[:-1]], device=self._device)
        logits: torch.Tensor = self._model(tokens, use_cache=False).logits[0, -len(text.choices) :]
        return logits

    def seconds_a_token(self) -> float:
        """The time of learning one token of a reply, from a step on a made-up text that changes nothing."""
        length = min(_STEP_TOKENS, self.context_length) // 2
        text = LabelledText.given([0] * (length // 4), [0] * length)
        shortlist, times = self.output_rows(torch.zeros(4 * _COMMON_TOKENS, dtype=torch.long)), []
        for _ in range(2):  # the first is a warm-up
            start, trained = time.monotonic(), [x.requires_grad_() for x in self.parameters.values()]
            loss = self.logits(text, shortlist).log_softmax(-1)[:, 0].mean()
            torch.autograd.grad(loss, trained, allow_unused=True)[0].cpu()  # waits for a GPU
            times.append(time.monotonic() - start)
        return min(times) / length

    @torch.no_grad()
    def save(self, folder: Path) -> None:
        """Adds the updates to the weights, and writes those in bf16 with the config. Training ends here."""
        for module, down, up in self._updated:
            _matrix_of(module).addmm_(up, down)
        with failing_as(f"cannot write {folder}"):
            self._model.to("cpu", torch.bfloat16).save_pretrained(folder)
        for path in folder.glob("*.safetensors"):  # the library ignores the umask, and shuts others out
            shutil.copymode(folder / "config.json", path)

    def _score(self, hidden: torch.Tensor) -> torch.Tensor:
        if self._shortlist is not None:
            return functional.linear(hidden, self._shortlist)
        return functional.linear(hidden, self._output.weight, self._output.bias)


def _matrix_of(module: Any) -> torch.Tensor:
    """A view of a layer's weights as [outputs, inputs]. GPT-2's layers store the transpose."""
    matrix: torch.Tensor = module.weight.T if isinstance(module, Conv1D) else module.weight
    return matrix


def _add_update(
    down: torch.Tensor, up: torch.Tensor, module: object, inputs: Sequence[torch.Tensor], output: torch.Tensor
) -> torch.Tensor:
    return torch.addmm(output.flatten(0, -2), inputs[0].flatten(0, -2) @ down.T, up.T).view_as(output)


class DraftLesson:
    """Teaches a draft model the target's probabilities, one text a step."""

    warm_up_steps = 4
    reports = 2  # each takes as long as learning a few percent of the texts

    def __init__(
        self, student: DraftStudent, texts: Sequence[LabelledText], held_out: Sequence[LabelledText]
    ) -> None:
        self._student, self._texts, self._held_out = student, texts, held_out
        self.parameters, self.rows = student.parameters, sum(map(len, texts))
        lowered = _TUNED_WIDTH / student.width * (_TUNED_TEXTS / len(texts)) ** 0.5
        self.learning_rate = _LEARNING_RATE * min(lowered, 1)
        labels = [text.choices[text.logprobs > _LEAST_LOGPROB] for text in texts]
        self._shortlist = np.union1d(
            np.arange(min(_COMMON_TOKENS, student.vocab_size)), np.concatenate(labels)
        )
        self._output_rows = student.output_rows(torch.from_numpy(self._shortlist))

    def batches(self, seed: int, skip: int) -> Iterator[LabelledText]:
        return iter(random.Random(seed).sample(self._texts, len(self._texts))[skip:])

    def loss(self, text: LabelledText) -> torch.Tensor:
        """Cross-entropy against the target's likeliest tokens, with a softmax over the shortlist alone."""
        logprobs = self._student.logits(text, self._output_rows).log_softmax(-1)
        columns = np.searchsorted(self._shortlist, text.choices).clip(max=len(self._shortlist) - 1)
        listed = np.where(self._shortlist[columns] == text.choices, text.logprobs, -math.inf)
        wanted = torch.from_numpy(listed / _TEACHER_TEMPERATURE).softmax(-1).nan_to_num().to(logprobs)
        return (
            -(logprobs.gather(1, torch.from_numpy(columns).to(logprobs.device)) * wanted).sum() / _STEP_TOKENS
        )

    @torch.no_grad()
    def acceptance(self) -> list[float]:
        runs: list[int] = []
        for text in self._held_out:
            right = self._student.logits(text).argmax(-1).cpu().numpy() == text.likeliest
            right = right[1:-1]  # the first token comes with the prefill, and the last needs no draft
            runs += [[*right[at : at + DEPTH], False].index(False) for at in range(len(right) + 1)]
        return acceptance_by_depth(runs)
