"""The keys of generation_config.json that change the text and are not plain sampling options."""

from collections.abc import Mapping
from typing import Any

from foredraft.errors import InputError

# Ways of decoding that are not implemented, each with the value under which it does nothing.
_ALWAYS: dict[str, object] = {
    "begin_suppress_tokens": [], "constraints": [], "dola_layers": None, "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1, "exponential_decay_length_penalty": None, "force_words_ids": [],
    "forced_bos_token_id": None, "forced_eos_token_id": None, "guidance_scale": 1, "min_length": 0,
    "no_repeat_ngram_size": 0, "num_beams": 1, "penalty_alpha": 0, "sequence_bias": [],
    "token_healing": False, "watermarking_config": None,
}  # fmt: skip
_WHEN_SAMPLING = {
    "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "typical_p": 1,
    "mirostat": 0, "sequence": None, "xtc_probability": 0,  # llama.cpp's
}  # fmt: skip


def unimplemented_keys(settings: Mapping[str, Any]) -> list[str]:
    neutral = _ALWAYS | (_WHEN_SAMPLING if settings.get("do_sample") else {})
    keys = [key for key, value in neutral.items() if settings.get(key) not in (None, value)]
    return keys + ["bad_words_ids"] * any(len(word) > 1 for word in _bad_words(settings))


def suppressed_tokens(settings: Mapping[str, Any], name: str, vocab_size: int) -> list[int]:
    """The tokens that the model must never write, such as those that stand for an image."""
    listed = settings.get("suppress_tokens") or []
    words = [word[0] for word in _bad_words(settings) if len(word) == 1]
    if not isinstance(listed, list) or not all(type(token) is int for token in listed + words):
        raise InputError(f"{name}: suppress_tokens and bad_words_ids must list token ids")
    ends = settings.get("eos_token_id")  # transformers never takes one of these for a bad word
    words = [token for token in words if token not in (ends if isinstance(ends, list) else [ends])]
    return [token for token in listed + words if 0 <= token < vocab_size]


def _bad_words(settings: Mapping[str, Any]) -> list[list[Any]]:
    words = settings.get("bad_words_ids") or []
    words = words if isinstance(words, list) else [None]  # which then fails the check of their types
    return [word if isinstance(word, list) else [None] for word in words]
