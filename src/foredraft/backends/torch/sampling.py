"""The sampler's filters and noise on a device, for many rows at once.

A row's token never depends on the other rows: the only sum is of integers, and so has no order.
"""

import math
from collections.abc import Callable

import torch

from foredraft.decoding.noise import MIX_1, MIX_2, NOISE_SPAN, STEP
from foredraft.decoding.sampler import Filters

_UNIT = 2.0**40  # the mass of the likeliest token. Eight million such tokens fit in 63 bits.

Ranked = tuple[torch.Tensor, torch.Tensor]  # each row's best logits and their ids, with ties to the lowest id


def rank(logits: torch.Tensor, count: int) -> Ranked:
    values, ids = logits.sort(dim=1, descending=True, stable=True)
    return values[:, :count], ids[:, :count]


def sample(
    logits: torch.Tensor,
    keys: torch.Tensor,
    filters: Filters,
    rank: Callable[[torch.Tensor, int], Ranked] = rank,
) -> torch.Tensor:
    """A token for each row, or -1 where its best logit is not finite. `keys` are the rows' noise keys."""
    temperature, top_k, top_p, min_p = filters
    peak = logits.amax(1, keepdim=True).double()
    most = top_k if top_k and top_k > 0 else None
    if most or top_p < 1:
        logits, ids = rank(logits, most or logits.shape[1])
    else:
        ids = torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
    # Dividing by a number would multiply by its reciprocal, which a tiny temperature overflows.
    scaled = (logits - peak) / torch.full_like(peak, temperature)
    dropped = scaled < max(-NOISE_SPAN, math.log(min_p) if min_p else -math.inf)
    if top_p < 1:
        mass = (scaled.exp() * _UNIT).long().cumsum(1)
        dropped[:, 1:] |= mass[:, :-1] >= mass[:, -1:].double() * top_p
    best = (scaled + _gumbel(keys[:, None], ids)).masked_fill_(dropped, -math.inf).argmax(1, keepdim=True)
    return ids.gather(1, best).where(peak.isfinite(), -1)[:, 0]


def _gumbel(keys: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """`noise.gumbel` in signed integers, which wrap as its unsigned ones do."""
    bits = ids * signed(STEP) + keys
    bits = (bits ^ _shifted(bits, 30)) * signed(MIX_1)
    bits = (bits ^ _shifted(bits, 27)) * signed(MIX_2)
    return -(-((_shifted(bits, 32).double() + 0.5) * 2.0**-32).log()).log()


def _shifted(bits: torch.Tensor, by: int) -> torch.Tensor:
    return (bits >> by) & ((1 << 64 - by) - 1)


def signed(word: int) -> int:
    return word - (word >> 63 << 64)
