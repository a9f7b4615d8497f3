"""The head in training, unrolled over several draft steps as it will be when it drafts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch.nn import functional

from foredraft.backends.torch.ops import TorchOps, rotate
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.weights import LoadedTensor, Weights
from foredraft.export.layouts import Files
from foredraft.models.family import EmbeddingAndHead, ModelConfig
from foredraft.models.heads.head import HeadModel
from foredraft.models.ops import Ops
from foredraft.training.optimizer import DEPTH, acceptance_by_depth
from foredraft.training.shards import TrainingBatch, TrainingSet
from foredraft.training.start import OUTPUT, VOCABULARY, WHITENING, Sample, Start, output_layer

_BATCH_ROWS = 512


@dataclass(frozen=True)
class Recipe:
    learning_rate: float = 0.42  # divided by the hidden size
    step_shares: tuple[float, ...] = (1.0, 0.3, 0.1)  # later draft steps matter less, and cost as much
    teacher_temperature: float = 0.7
    frozen: tuple[str, ...] = (OUTPUT,)


class Design(Protocol):
    """How one kind of head is initialized, built and saved."""

    captures: tuple[int, ...]
    title: str  # these three go into its model card
    tag: str
    reads: str

    @property
    def decoder(self) -> ModelConfig: ...

    def start(self, sample: Sample, tables: EmbeddingAndHead, vocabulary: torch.Tensor) -> Start: ...

    def build(self, ops: Ops[torch.Tensor], weights: Weights) -> Sequence[HeadModel[torch.Tensor]]:
        """A head for each draft step. The last serves the remaining steps too."""

    def files(self, student: "Student", temperature: float, target: Checkpoint) -> Files:
        """The head's files, with the whitening and the teacher's `temperature` folded into the weights."""


class Student:
    def __init__(self, design: Design, start: Start, tables: EmbeddingAndHead, device: torch.device) -> None:
        self.ops = TorchOps(device)
        tensors = [LoadedTensor.of(name, tensor.cpu().numpy()) for name, tensor in start.items()]
        self._heads = design.build(self.ops, Weights("the new head", tensors))
        self._spec, self.embedding = design.decoder.attention[0], tables.embedding
        self.vocabulary = start[VOCABULARY].to(device)
        self._fixed = {WHITENING: start[WHITENING].to(device)} if WHITENING in start else {}
        self._teacher = output_layer(tables, self.vocabulary)

    def tensors(self) -> dict[str, torch.Tensor]:
        return self.ops.tensors | self._fixed

    def loss(self, batch: TrainingBatch, shares: Sequence[float], temperature: float) -> torch.Tensor:
        """Cross-entropy against the target's distribution. Step k runs on a random `shares[k]` of rows."""
        with torch.no_grad():
            wanted = torch.softmax(batch.final @ self._teacher.T / temperature, -1)
            wanted *= torch.isin(batch.following, self.vocabulary)[:, None]
        shares = [*shares, *[shares[-1]] * (len(self._heads) - len(shares))]
        losses = [
            functional.cross_entropy(logits, wanted[rows], reduction="sum")
            for rows, logits in self.unroll(batch, shares)
        ]
        return torch.stack(losses).sum() / len(batch)

    @torch.no_grad()
    def right_drafts(self, batch: TrainingBatch) -> list[int | None]:
        """How many greedy drafts after each row are right, or None for a row outside an answer."""
        right = torch.zeros(len(batch), DEPTH + 1, dtype=torch.bool, device=batch.text.device)
        for step, (rows, logits) in enumerate(self.unroll(batch, [1.0] * DEPTH)):
            right[rows - step, step] = self.vocabulary[logits.argmax(-1)] == batch.following[rows]
        runs = zip(right.int().argmin(1).tolist(), batch.in_answer.tolist(), strict=True)
        return [run if in_answer else None for run, in_answer in runs]

    def unroll(
        self, batch: TrainingBatch, shares: Sequence[float]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields, for each draft step, the rows whose tokens are its input, and its logits."""
        roots = torch.arange(len(batch), device=batch.text.device)
        draws = torch.rand(len(batch), device=roots.device)
        embeddings = torch.from_numpy(self.embedding.rows(batch.tokens.cpu().numpy()).float32())
        embeddings = embeddings.to(roots.device)
        captured = batch.captured @ self._fixed[WHITENING].T if self._fixed else batch.captured
        states = self._heads[0].fuse(captured)
        last = len(self._heads) - 1
        for step, share in enumerate(shares):
            if step:
                text_ahead = functional.pad(batch.text, (0, step), value=-1)[roots + step]
                # A head's first step needs every row, since the later rows attend to them.
                kept = (text_ahead == batch.text[roots]) & (draws[roots] < (share if step > last else 1))
                roots, states = roots[kept], states[kept]
            if not len(roots):
                return
            # A row sees its text's rows of its head's first step up to its root, and then its own ancestors.
            if step <= last:
                cache: list[tuple[torch.Tensor, torch.Tensor]] = []
                visible = (batch.text[roots, None] == batch.text[roots]) & (roots[:, None] >= roots)
            else:
                visible = torch.cat([visible[kept], roots[:, None] == roots], 1)
            head, rows = self._heads[min(step, last)], roots + step
            hidden = head.hidden(embeddings[rows], states, partial(self._attend, cache, rows, visible))
            yield rows, head.logits(hidden)
            states = head.next_state(hidden)

    def _attend(
        self,
        cache: list[tuple[torch.Tensor, torch.Tensor]],
        positions: torch.Tensor,
        visible: torch.Tensor,
        layer: int,
        *projections: torch.Tensor,
    ) -> torch.Tensor:
        rope, width = self._spec.rope, self._spec.head_dim
        queries, keys, values = (x.reshape(len(x), -1, width).transpose(0, 1) for x in projections)
        cache.append((rotate(keys, positions, rope), values))
        keys, values = (torch.cat(parts, 1)[None] for parts in zip(*cache, strict=True))
        queries = rotate(queries, positions, rope)[None]
        attended = functional.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
        return attended[0].transpose(0, 1).flatten(1)


class HeadLesson:
    """Teaches a head the target's distribution."""

    warm_up_steps, reports = 20, 10

    def __init__(self, student: Student, corpus: TrainingSet, held_out: TrainingSet, recipe: Recipe) -> None:
        self._student, self._corpus, self._held_out, self._recipe = student, corpus, held_out, recipe
        self.parameters = {name: p for name, p in student.ops.parameters.items() if name not in recipe.frozen}
        self.rows, self.learning_rate = corpus.rows, recipe.learning_rate / student.embedding.shape[1]

    def batches(self, seed: int, skip: int) -> Iterator[TrainingBatch]:
        return self._corpus.batches(_BATCH_ROWS, seed, skip)

    def loss(self, batch: TrainingBatch) -> torch.Tensor:
        return self._student.loss(batch, self._recipe.step_shares, self._recipe.teacher_temperature)

    def acceptance(self) -> list[float]:
        batches = self._held_out.batches(_BATCH_ROWS)
        return acceptance_by_depth([run for batch in batches for run in self._student.right_drafts(batch)])
