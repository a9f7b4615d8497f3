"""Upper estimates of the memory that a query's prompts and replies take, as Python's objects."""

from collections.abc import Sequence

from foredraft.decoding.reply import Chunk
from foredraft.server.replies.choices import Choice

_PROMPT_TOKEN_BYTES = 136  # in the list of tokens, and in the indexes of its n-grams and its quotes
_REPLY_TOKEN_BYTES = 1024  # with a chunk of its own, its text and the parser's piece
_LOGPROB_BYTES = 160


def prompt_bytes(choices: Sequence[Choice]) -> int:
    """With the pixels of their images, which the choices of a prompt share, and their scores."""
    size = _PROMPT_TOKEN_BYTES * sum(len(choice.prompt) for choice in choices)
    for scoring in {choice.scoring for choice in choices}:
        if scoring:
            size += len(scoring.tokens) * _LOGPROB_BYTES * ((scoring.sampling.logprobs or 0) + 2)
    if (request := choices[0].request) and request.images:
        size += sum(getattr(value, "nbytes", 0) for value in request.images.inputs.values())
    return size


def reply_bytes(chunk: Chunk) -> int:
    logprobs = sum(len(token.top) + 2 for token in chunk.logprobs or ())
    return _REPLY_TOKEN_BYTES * len(chunk.token_ids) + _LOGPROB_BYTES * logprobs
