"""Checks for models in a quantized file."""

import numpy as np

from foredraft import Sampling, Speculation
from support import PLAIN, user

TOKENS = list(range(3, 250, 5))
SAMPLED = Sampling(0.8, seed=3, max_tokens=24, ignore_eos=True)
TREE = Speculation("fixed", depth=3, width=2)
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
GEMMA = {
    "num_hidden_layers": 7,
    "sliding_window": 8,
    "query_pre_attn_scalar": 12,
    "rope_parameters": GEMMA_ROPE,
}


def error_of(expected, actual):
    return np.sqrt(np.mean((expected - actual) ** 2)) / expected.std()


def keeps_the_guarantee(engine):
    drafted = engine.generate(user("hi"), SAMPLED, TREE)
    return (
        drafted.stats.accepted and drafted.token_ids == engine.generate(user("hi"), SAMPLED, PLAIN).token_ids
    )
