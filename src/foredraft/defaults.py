"""The sampling that a checkpoint suggests, which the command line and the server start from."""

from collections.abc import Mapping
from typing import Any

from foredraft.decoding.options import Sampling

_FILTERS = ("top_k", "top_p", "min_p")


def sampling_from(generation_config: Mapping[str, Any], given: Mapping[str, Any]) -> Sampling:
    """As in transformers, decoding is greedy unless the checkpoint or the user asks to sample."""
    names = {"repetition_penalty": "repetition_penalty", "max_new_tokens": "max_tokens"}
    if samples := generation_config.get("do_sample"):
        names |= {name: name for name in ("temperature", *_FILTERS)}
    defaults = {
        ours: value for key, ours in names.items() if (value := generation_config.get(key)) is not None
    }
    if given.get("top_k") or given.get("top_p") is not None or given.get("min_p"):
        defaults["temperature"] = defaults.get("temperature") or 1.0
    elif not samples:
        defaults["temperature"] = 0.0
    return Sampling(**defaults | {name: value for name, value in given.items() if value is not None})
