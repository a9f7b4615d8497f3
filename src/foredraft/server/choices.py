"""One choice of a response: its entries in a stream, and its whole, which is made of the same pieces."""

import secrets
from collections.abc import Collection
from typing import Any

from foredraft.decoding.reply import Chunk, Reply, TokenLogprobs
from foredraft.decoding.request import Request
from foredraft.engine import Engine
from foredraft.server.reply_parser import MARKERS, Piece, ReplyParser

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # OpenAI's logprob for what JSON cannot write


class Choice:
    """A subclass gives each entry the shape of its route."""

    prefix: str  # of a response's id
    whole_object: str
    chunk_object: str

    def __init__(self, engine: Engine, request: Request, index: int) -> None:
        self.request, self.index = request, index
        self.reasoning_tokens = 0
        self.reply: Reply | None = None
        self._engine = engine

    def push(self, chunk: Chunk) -> Json:
        self.reply = chunk.reply
        return self._entry(self._streamed(chunk))

    def whole(self) -> Json:
        return self._entry(self._whole())

    def _streamed(self, chunk: Chunk) -> Json:
        raise NotImplementedError

    def _whole(self) -> Json:
        raise NotImplementedError

    def _entry(self, fields: Json) -> Json:
        ending: Json = {"finish_reason": None}
        if reply := self.reply:
            speculation = reply.stats.to_dict()
            ending = {"finish_reason": reply.finish_reason, "seed": reply.seed, "speculation": speculation}
        return {"index": self.index, **ending, **fields}

    def _scored(self, source: Chunk | Reply) -> list[tuple[int, TokenLogprobs]]:
        """Without an end token, which is no part of the text."""
        pairs = zip(source.token_ids, source.logprobs or (), strict=True)
        return [pair for pair in pairs if pair[0] not in self.request.end_tokens]

    def _token(self, token: int, logprob: float) -> Json:
        data = self._engine.vocabulary.bytes_of(token)
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(data)}


class ChatChoice(Choice):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self,
        engine: Engine,
        request: Request,
        index: int,
        tools: Collection[str],
        thinking: bool,
        one_call: bool,
    ) -> None:
        super().__init__(engine, request, index)
        self._parser, self._one_call = ReplyParser(tools, thinking), one_call
        self._markers = {engine.tokenizer.id_of(marker): marker for marker in MARKERS}
        self._pieces: list[Piece] = []
        self._calls: list[Json] = []
        self._opening = {"role": "assistant", "content": ""}

    def _streamed(self, chunk: Chunk) -> Json:
        pieces = []
        for token, text in zip(chunk.token_ids, chunk.pieces, strict=True):
            was_thinking = self._parser.thinking
            pieces += self._parser.push(text + self._hidden_marker(token))
            self.reasoning_tokens += was_thinking or self._parser.thinking
        if chunk.reply:
            pieces += self._parser.push("", last=True)
        self._pieces += pieces
        delta: Json = self._opening | _texts(pieces)
        self._opening = {}
        for piece in pieces:
            if piece.kind == "call" and not (self._one_call and self._calls):
                function = {"name": piece.name, "arguments": piece.text}
                call = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
                delta.setdefault("tool_calls", []).append({"index": len(self._calls), **call})
                self._calls.append(call)
        return {"delta": delta, **self._shared(chunk)}

    def _whole(self) -> Json:
        assert self.reply
        message: Json = {"role": "assistant", "content": None if self._calls else "", "refusal": None}
        message |= _texts(self._pieces) | ({"tool_calls": self._calls} if self._calls else {})
        return {"message": message, **self._shared(self.reply)}

    def _hidden_marker(self, token: int) -> str:
        """A tokenizer may count a marker as special, and then it is missing from the text."""
        marker = self._markers.get(token, "")
        return "" if not marker or self._engine.tokenizer.decode([token]) else marker

    def _shared(self, source: Chunk | Reply) -> Json:
        fields: Json = {"logprobs": None}
        if source.logprobs is not None:
            content = [
                self._token(token, own.logprob) | {"top_logprobs": [self._token(*t) for t in own.top.items()]}
                for token, own in self._scored(source)
            ]
            fields["logprobs"] = {"content": content, "refusal": None}
        if self._calls and self.reply and self.reply.finish_reason == "stop":
            fields["finish_reason"] = "tool_calls"
        return fields


def _texts(pieces: list[Piece]) -> Json:
    content, reasoning = (
        "".join(p.text for p in pieces if p.kind == kind) for kind in ("content", "reasoning")
    )
    # Clients know reasoning by one name or the other.
    texts = {"content": content, "reasoning_content": reasoning, "reasoning": reasoning}
    return {name: text for name, text in texts.items() if text}


class TextChoice(Choice):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, engine: Engine, request: Request, index: int, prompt: str, echo: bool) -> None:
        super().__init__(engine, request, index)
        self._echo = self._opening = prompt if echo else ""
        self._offsets = [len(prompt)]  # of each token's text, and of the next one's

    def _streamed(self, chunk: Chunk) -> Json:
        first, text, self._opening = len(self._offsets) - 1, self._opening + chunk.text, ""
        for piece in chunk.pieces:
            self._offsets.append(self._offsets[-1] + len(piece))
        return {"text": text, "logprobs": self._logprobs(chunk, first)}

    def _whole(self) -> Json:
        assert self.reply
        return {"text": self._echo + self.reply.text, "logprobs": self._logprobs(self.reply, 0)}

    def _logprobs(self, source: Chunk | Reply, first: int) -> Json | None:
        if source.logprobs is None:
            return None
        scored = self._scored(source)
        chosen = [self._token(token, own.logprob) for token, own in scored]
        tops = [[self._token(*t) for t in (own.top | {token: own.logprob}).items()] for token, own in scored]
        return {
            "tokens": [entry["token"] for entry in chosen],
            "token_logprobs": [entry["logprob"] for entry in chosen],
            "top_logprobs": [{entry["token"]: entry["logprob"] for entry in top} for top in tops],
            "text_offset": self._offsets[first : first + len(scored)],
        }
