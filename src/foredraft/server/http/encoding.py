"""Writes JSON in pieces, as one call to `json.dumps` would hold the GIL for all of a long reply."""

import json
import secrets
from collections.abc import Iterator
from itertools import islice
from typing import Any

from starlette.responses import JSONResponse

_HOLE = secrets.token_hex(16)
_BATCH = 32
_BLOCK_BYTES = 256 << 10


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        # The pieces are ASCII, so even half of a surrogate pair can be quoted.
        return "".join(json_pieces(content)).encode()


def json_pieces(value: Any) -> Iterator[str]:
    """An iterator within `value` becomes an array, whose items are made only as they are written."""
    arrays: list[Iterator[Any]] = []

    def hole(items: Any) -> str:
        arrays.append(iter(items))
        return _HOLE

    *texts, last = json.dumps(value, default=hole).split(f'"{_HOLE}"')
    for text, items in zip(texts, arrays, strict=True):
        yield f"{text}["
        comma = ""
        while batch := list(islice(items, _BATCH)):
            yield comma + json.dumps(batch)[1:-1]
            comma = ", "
        yield "]"
    yield last


def next_block(pieces: Iterator[str]) -> tuple[bytes, bool]:
    """Enough of the pieces for one write, and whether more may follow."""
    block, size = [], 0
    for piece in pieces:
        block.append(piece)
        if (size := size + len(piece)) >= _BLOCK_BYTES:
            break
    return "".join(block).encode(), size >= _BLOCK_BYTES
