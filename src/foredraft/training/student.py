"""The head in training, unrolled over several draft steps as it will be when it drafts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from foredraft.backends.torch.ops import TorchOps, rotate
from foredraft.checkpoints.weights import LoadedTensor, Weights
from foredraft.models.eagle3 import Eagle3
from foredraft.models.eagle3_config import Eagle3Config
from foredraft.models.llama import Tables
from foredraft.training.shards import Batch

DEPTH = 3  # of the chains by which acceptance is judged
WHITENING, VOCABULARY = "whitening", "vocabulary"  # what a start holds beside the head's own tensors


class Student:
    def __init__(
        self, config: Eagle3Config, start: Mapping[str, torch.Tensor], tables: Tables, device: torch.device
    ) -> None:
        self.ops = TorchOps(device)
        tensors = [LoadedTensor.of(name, tensor.cpu().numpy()) for name, tensor in start.items()]
        self._model = Eagle3(config, self.ops, Weights("the new head", tensors))
        self._decoder, self._embedding = config.decoder, tables.embedding.mapped()
        self.vocabulary, self._whitening = start[VOCABULARY].to(device), start[WHITENING].to(device)
        self._teacher = output_layer(tables, self.vocabulary)

    def tensors(self, temperature: float) -> dict[str, torch.Tensor]:
        """As they are saved: `fc` reads the states as they come, and logits are on the target's scale."""
        own = self.ops.tensors
        return own | {
            "fc.weight": own["fc.weight"] @ self._whitening,
            "norm.weight": own["norm.weight"] * temperature,
        }

    def loss(self, batch: Batch, shares: Sequence[float], temperature: float) -> torch.Tensor:
        """Cross-entropy against the target's distribution. Step k runs on a random `shares[k]` of rows."""
        with torch.no_grad():
            wanted = torch.softmax(batch.final @ self._teacher.T / temperature, -1)
            wanted *= torch.isin(batch.following, self.vocabulary)[:, None]
        losses = [
            functional.cross_entropy(logits, wanted[rows], reduction="sum")
            for rows, logits in self.unroll(batch, shares)
        ]
        return torch.stack(losses).sum() / len(batch)

    @torch.no_grad()
    def acceptance(self, batches: Iterable[Batch]) -> list[float]:
        """Plays greedy rounds over the answers. For each depth, the share that accept a draft there."""
        accepted: list[int] = []
        for batch in batches:
            right = torch.zeros(len(batch), DEPTH + 1, dtype=torch.bool, device=batch.text.device)
            for step, (rows, logits) in enumerate(self.unroll(batch, [1.0] * DEPTH)):
                right[rows - step, step] = self.vocabulary[logits.argmax(-1)] == batch.following[rows]
            runs, in_answer, row = right.int().argmin(1).tolist(), batch.in_answer.tolist(), 0
            while row < len(batch):
                if in_answer[row]:
                    accepted.append(runs[row])
                    row += runs[row]
                row += 1
        return [sum(run > depth for run in accepted) / max(len(accepted), 1) for depth in range(DEPTH)]

    def unroll(self, batch: Batch, shares: Sequence[float]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """For each step, the rows whose tokens it read, and its logits."""
        roots = torch.arange(len(batch), device=batch.text.device)
        luck = torch.rand(len(batch), device=roots.device)
        embeddings = torch.from_numpy(self._embedding[batch.tokens.cpu().numpy()].astype(np.float32)).to(
            roots.device
        )
        states = self._model.fuse(batch.captured @ self._whitening.T)
        # A row sees its text's first-step rows up to its root, and then its own ancestors.
        visible = (batch.text[:, None] == batch.text) & (roots[:, None] >= roots)
        cache: list[tuple[torch.Tensor, torch.Tensor]] = []
        for step, share in enumerate(shares):
            if step:
                text_ahead = functional.pad(batch.text, (0, step), value=-1)[roots + step]
                kept = (text_ahead == batch.text[roots]) & (luck[roots] < share)
                roots, states = roots[kept], states[kept]
                visible = torch.cat([visible[kept], roots[:, None] == roots], 1)
            if not len(roots):
                return
            rows = roots + step
            hidden = self._model.hidden(embeddings[rows], states, partial(self._attend, cache, rows, visible))
            yield rows, self._model.logits(hidden)
            states = self._model.next_state(hidden)

    def _attend(
        self,
        cache: list[tuple[torch.Tensor, torch.Tensor]],
        positions: torch.Tensor,
        visible: torch.Tensor,
        layer: int,
        *projections: torch.Tensor,
    ) -> torch.Tensor:
        rope, width = self._decoder.rope, self._decoder.head_dim
        queries, keys, values = (x.reshape(len(x), -1, width).transpose(0, 1) for x in projections)
        cache.append((rotate(keys, positions, rope), values))
        keys, values = (torch.cat(parts, 1)[None] for parts in zip(*cache, strict=True))
        queries = rotate(queries, positions, rope)[None]
        attended = functional.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
        return attended[0].transpose(0, 1).flatten(1)


def output_layer(tables: Tables, vocabulary: torch.Tensor) -> torch.Tensor:
    """The target's, for these tokens, with its last norm's weights folded in."""
    rows = tables.output.mapped()[vocabulary.cpu().numpy()].astype(np.float32)
    return torch.from_numpy(rows * tables.norm.read().astype(np.float32)).to(vocabulary.device)
