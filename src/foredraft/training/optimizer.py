"""Gradient steps, with a learning-rate schedule that spans the time limit."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Protocol

import torch

from foredraft.errors import InputError

DEPTH = 3  # of the draft chains that measure the acceptance rate


class Lesson(Protocol):
    """A head or a draft model in training, with its texts and its recipe."""

    parameters: dict[str, torch.Tensor]  # those that are trained
    rows: int  # in one pass over the texts
    learning_rate: float
    warm_up_steps: int
    reports: int  # how often a run measures the acceptance rate, after the first time

    def batches(self, seed: int, skip: int) -> Iterable[Sized]:
        """One shuffled pass over the texts, less its first `skip` batches. A batch's length is its rows."""

    def loss(self, batch: Any) -> torch.Tensor: ...

    def acceptance(self) -> list[float]:
        """The share of greedy rounds that accept a draft at each depth, on the held-out texts."""


def acceptance_by_depth(runs: Sequence[int | None]) -> list[float]:
    """Simulates rounds over rows that each have so many right drafts after them. None is outside a reply."""
    accepted, row = [], 0
    while row < len(runs):
        if (run := runs[row]) is not None:
            accepted.append(run)
            row += run
        row += 1
    return [sum(run > depth for run in accepted) / max(len(accepted), 1) for depth in range(DEPTH)]


class Optimizer:
    def __init__(self, lesson: Lesson, seed: int) -> None:
        self.lesson, self._seed = lesson, seed
        self._trained = {name: parameter.requires_grad_() for name, parameter in lesson.parameters.items()}
        self._adam = torch.optim.AdamW(
            self._trained.values(), betas=(0.9, 0.99), weight_decay=0.05, fused=True
        )
        self.counts = {"steps": 0, "rows": 0, "epoch": 0, "batch": 0}
        self._batches = self._endless_batches()

    def step(self, progress: float) -> float:
        """Takes one training step, and returns its loss. `progress` runs from 0 to 1."""
        lesson, batch = self.lesson, next(self._batches)
        self.counts["steps"] += 1
        self.counts["rows"] += len(batch)
        scale = min(self.counts["steps"] / lesson.warm_up_steps, 1) * (1 - progress)
        self._adam.param_groups[0]["lr"] = lesson.learning_rate * scale
        torch.autograd.backward(loss := lesson.loss(batch))
        if not torch.nn.utils.clip_grad_norm_(self._trained.values(), 1.0).isfinite():
            raise InputError("training diverged; start again with another --seed and --overwrite")
        self._adam.step()
        self._adam.zero_grad()
        return loss.item()

    def state(self) -> dict[str, Any]:
        return {"weights": self._trained, "adam": self._adam.state_dict(), "counts": self.counts}

    def restore(self, state: dict[str, Any]) -> None:
        for name, parameter in self._trained.items():
            parameter.detach().copy_(state["weights"][name])
        self._adam.load_state_dict(state["adam"])
        self.counts |= state["counts"]

    def _endless_batches(self) -> Iterator[Sized]:
        counts = self.counts
        while True:
            for batch in self.lesson.batches(self._seed + counts["epoch"], counts["batch"]):
                counts["batch"] += 1
                yield batch
            counts |= {"epoch": counts["epoch"] + 1, "batch": 0}
