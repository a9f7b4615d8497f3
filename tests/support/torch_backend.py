"""Loads tiny models on the torch back end."""

import pytest
import torch

from foredraft import Engine, Speculation

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")),
    pytest.param("mps", marks=pytest.mark.skipif(not torch.mps.is_available(), reason="no MPS device")),
]
TREE = Speculation("fixed", depth=4, width=2, ngram=False)


def load(model, draft=None, device="cpu", **options):
    return Engine.load(model, draft, "torch", "float32", threads=1, device=device, **options)


def ids(replies):
    return [reply.token_ids for reply in replies]
