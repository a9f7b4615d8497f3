"""Cuts a text of any length into windows that can be scored."""

from foredraft.engine import Engine
from foredraft.errors import InputError


def windows(engine: Engine, text: str, size: int) -> list[list[int]]:
    """Token ids in runs of at most `size`. A run's first token is context, and each other is scored once."""
    ids, start = engine.tokenizer.encode_prompt(text), engine.tokenizer.encode_prompt("")[:1]
    if len(ids) < 2:
        raise InputError("the text is too short to score; it needs two tokens or more")
    # A model that was trained with a start token does badly without one.
    start = start if start == ids[:1] else []
    return [[*(start or ids[at - 1 : at]), *ids[at : at + size - 1]] for at in range(1, len(ids), size - 1)]
