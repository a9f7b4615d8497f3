"""Text to token ids and back, exactly as `tokenizer.json` says."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from foredraft.errors import InputError
from foredraft.files.reading import read_settings, read_text
from foredraft.files.writing import json_bytes
from foredraft.text.chat_template import ChatTemplate, Message, find_template
from foredraft.text.control_tokens import ESCAPE, ControlTokens, escaping_pipeline, is_control

_LONG_TEXT = 50_000  # characters, which take about 50 ms


class TokenizerParts(NamedTuple):
    """All that a `Tokenizer` is made of, from a folder or from a GGUF file."""

    pipeline: Any  # a `tokenizers.Tokenizer`
    special_tokens: dict[str, str]  # by role, such as "eos_token"
    template: str | None
    tool_use_template: str | None = None
    # llama.cpp and Ollama treat a rendered chat as any other prompt. transformers leaves BOS to the template.
    adds_bos_to_chats: bool = False


class Tokenizer:
    """A model's tokenizer, with its special tokens and its chat template."""

    def __init__(self, source: Path | TokenizerParts) -> None:
        parts = source if isinstance(source, TokenizerParts) else _read_folder(source)
        self._tokenizer, self.special_tokens, template, tool_use, self._adds_bos_to_chats = parts
        self.use_template(template, for_chat=bool(template), tool_use=tool_use)

    def use_template(self, source: str | None, for_chat: bool, tool_use: str | None = None) -> None:
        """Sets the chat template, before the first chat. `for_chat` is false for what may be a base model."""
        self.is_for_chat = for_chat  # whether a prompt of plain text is taken as a user's message
        self.template_source = source or ""
        self._markup = self.template_source + (tool_use or "")
        self._template = ChatTemplate(source, self.special_tokens, tool_use) if source else None

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    @property
    def end_token(self) -> int | None:
        name = self.special_tokens.get("eos_token")
        return self.id_of(name) if name else None

    def id_of(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def has_added_token(self, token: str) -> bool:
        return self.id_of(token) in self._added

    @cached_property
    def _added(self) -> dict[int, Any]:
        """Each `tokenizers.AddedToken`, by its id."""
        return dict(self._tokenizer.get_added_tokens_decoder())

    def as_json_with(self, special_token: str) -> tuple[str, int]:
        """A `tokenizer.json` that has one more token, and that token's id."""
        copy = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        copy.add_special_tokens([special_token])
        return copy.to_str(), copy.encode(special_token, add_special_tokens=False).ids[-1]

    def files(self) -> dict[str, bytes]:
        """The files by which a model's folder would have this tokenizer, here and in transformers."""
        config = {"tokenizer_class": "PreTrainedTokenizerFast", **self.special_tokens}
        config |= {"chat_template": self.template_source} if self.is_for_chat else {}
        return {
            "tokenizer.json": self._tokenizer.to_str().encode(),
            "tokenizer_config.json": json_bytes(config),
        }

    def encode(self, text: str) -> list[int]:
        """Encodes the text without adding special tokens."""
        return self._encode(text, add_special_tokens=False)

    def encode_prompt(self, text: str) -> list[int]:
        """Adds the BOS token that `tokenizer.json` asks for, unless the text has it already."""
        start = self.special_tokens.get("bos_token")
        return self._encode(text, add_special_tokens=not (start and text.startswith(start)))

    def encode_chat(self, text: str) -> list[int]:
        """Encodes a rendered chat, in which escaped names of control tokens are plain text."""
        return self.encode_prompt(text) if self._adds_bos_to_chats else self.encode(text)

    @cached_property
    def control_tokens(self) -> ControlTokens:
        added = self._added.values()
        return ControlTokens(token.content for token in added if is_control(token, self._markup))

    @cached_property
    def _escaping(self) -> Any:
        return escaping_pipeline(self._tokenizer, self._markup)

    def render_chat(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> str:
        return self.require_template().render(messages, arguments)

    def require_template(self) -> ChatTemplate:
        if self._template is None:
            raise InputError(
                "this model has no chat template, and its files do not tell which it needs; give one with "
                "--chat-template FILE (chat_template= in Python), or give a raw prompt"
            )
        return self._template

    def decode(self, token_ids: Sequence[int], special: bool = False) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=not special))

    def hidden_text(self, token: int) -> str | None:
        """The text of a token that `decode` leaves out: a special token's, or "" for padding. Else None."""
        return "" if self._tokenizer.id_to_token(token) is None else self._special_texts.get(token)

    @cached_property
    def _special_texts(self) -> dict[int, str]:
        return {at: token.content for at, token in self._added.items() if token.special}

    def token_names(self) -> tuple[dict[str, int], set[int]]:
        """Each token's id by its name in the vocabulary, and the ids of the added tokens."""
        return self._tokenizer.get_vocab(), set(self._added)

    def first_difference(self, other: "Tokenizer") -> str | None:
        """Describes an id that stands for different text in the two, if there is one.

        Added tokens are exempt where both have one or either has none: siblings often name their
        control tokens differently.
        """
        if self._tokenizer is other._tokenizer:
            return None
        ours, theirs = self._tokenizer.get_vocab(), other._tokenizer.get_vocab()
        for token_id in sorted({token_id for _, token_id in ours.items() ^ theirs.items()}):
            mine, yours = self._tokenizer.id_to_token(token_id), other._tokenizer.id_to_token(token_id)
            if (mine and token_id not in self._added) or (yours and token_id not in other._added):
                return f"id {token_id} is {mine!r} in one and {yours!r} in the other"
        return None

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        require_unicode(text)
        pipeline = self._escaping if ESCAPE in text else self._tokenizer
        with _failing_as("the model's tokenizer cannot encode this text"):
            if len(text) > _LONG_TEXT:  # only the batch calls release the GIL, and they start threads
                return list(pipeline.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
            return list(pipeline.encode(text, add_special_tokens=add_special_tokens).ids)


@contextmanager
def _failing_as(problem: str) -> Iterator[None]:
    """Turns the tokenizers library's failures, even a panic in Rust, into an InputError."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise InputError(f"{problem} ({error})") from None


def _read_folder(folder: Path) -> TokenizerParts:
    path = folder / "tokenizer.json"
    if not path.exists():
        raise InputError(f"{path} is missing; save the model's fast tokenizer beside its weights")
    text = read_text(path)
    with _failing_as(f"{path} is truncated or damaged; download it again"):
        pipeline = _parse(text)
    config = read_settings(folder / "tokenizer_config.json")
    special = _special_tokens(read_settings(folder / "special_tokens_map.json")) | _special_tokens(config)
    template, tool_use = (find_template(folder, config, name) for name in ("default", "tool_use"))
    return TokenizerParts(pipeline, special, template, tool_use)


@lru_cache(maxsize=1)  # a draft model usually has the very same file
def _parse(text: str) -> Any:
    tokenizer = tokenizers.Tokenizer.from_str(text)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text is not valid Unicode at character {error.start + 1}") from None


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    values = {k: v.get("content") if isinstance(v, dict) else v for k, v in config.items()}
    return {key: value for key, value in values.items() if key.endswith("_token") and isinstance(value, str)}
