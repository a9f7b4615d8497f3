"""Logits that stay on their device until something needs a whole row.

Whatever is asked about one row is fetched for all, so that a pass waits for the device once.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from foredraft.backends.device import Floats, Ids
from foredraft.backends.torch.sampling import Ranked, rank, sample, signed
from foredraft.decoding.sampler import Draw, Filters, SamplingScores

# A CPU does better to sample only the rows that a walk visits. MPS lacks the float64 that the noise needs.
SAMPLING_DEVICES = ("cuda",)
_SAMPLED_LOGITS = 1 << 23  # at once, which takes about 400 MB
_MOST_SHARED = 256  # a longer list of best tokens is fetched only for the rows that want it


class TorchScores:
    def __init__(self, logits: torch.Tensor) -> None:
        self.on_device = logits
        self._tops: dict[int, tuple[Ids, Floats]] = {}

    def top(self, rows: Sequence[int], k: int) -> tuple[Ids, Floats]:
        if k > _MOST_SHARED:
            return self._best(self.on_device[list(rows)], k)
        if k not in self._tops:
            self._tops[k] = self._best(self.on_device, k)
        ids, values = self._tops[k]
        return ids[list(rows)], values[list(rows)]

    def logits(self, row: int) -> Floats:
        logits: Floats = self.on_device[row].float().cpu().numpy().copy()
        return logits

    def _best(self, logits: torch.Tensor, k: int) -> tuple[Ids, Floats]:
        found = logits.max(1, keepdim=True) if k == 1 else logits.topk(min(k, logits.shape[1]), sorted=False)
        # In one copy, since float32 holds any id exactly.
        values, places = torch.stack([each.float() for each in found]).cpu().numpy()
        if k > 1:
            order = np.lexsort((places, -values))
            places, values = np.take_along_axis(places, order, 1), np.take_along_axis(values, order, 1)
        return places.astype(np.int64), values


class DeviceSampling(TorchScores, SamplingScores):
    def __init__(self, logits: torch.Tensor) -> None:
        super().__init__(logits)
        self._drawn: dict[Draw, int] = {}

    def draw(self, draws: Sequence[Draw]) -> list[int]:
        alike: defaultdict[Filters, list[Draw]] = defaultdict(list)
        for draw in draws:
            if draw not in self._drawn:
                alike[draw.filters].append(draw)
        size = max(_SAMPLED_LOGITS // self.on_device.shape[1], 1)
        groups = [group[at : at + size] for group in alike.values() for at in range(0, len(group), size)]
        if groups:
            tokens = torch.cat([self._sample(group) for group in groups]).cpu().tolist()
            self._drawn.update(zip((draw for group in groups for draw in group), tokens, strict=True))
        return [self._drawn[draw] for draw in draws]

    def _sample(self, draws: Sequence[Draw]) -> torch.Tensor:
        asked = torch.tensor([[draw.row for draw in draws], [signed(draw.noise_key) for draw in draws]])
        rows, keys = asked.to(self.on_device.device, non_blocking=True)
        return sample(self.on_device[rows], keys, draws[0].filters, self._rank)

    def _rank(self, logits: torch.Tensor, count: int) -> Ranked:
        return rank(logits, count)


def target_scores(logits: torch.Tensor) -> TorchScores:
    return DeviceSampling(logits) if logits.device.type in SAMPLING_DEVICES else TorchScores(logits)
