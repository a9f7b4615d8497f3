"""The public face: loads the parts, and drives the decode loop for callers."""

import threading
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from foredraft.assembly import ModelName, Parts, Wishes, assemble
from foredraft.checkpoints.chat_template import Message
from foredraft.checkpoints.detokenizer import IncrementalDetokenizer
from foredraft.checkpoints.images import image_parts, open_images
from foredraft.checkpoints.tokenizer import Tokenizer, require_unicode
from foredraft.decoding.core import Core
from foredraft.decoding.costs import PassCosts
from foredraft.decoding.options import Sampling, Speculation, token_ids
from foredraft.decoding.protocols import Drafter, Images
from foredraft.decoding.reply import Chunk, Reply
from foredraft.decoding.request import Request
from foredraft.drafters.ngram import NgramDrafter
from foredraft.drafters.prediction import PredictionDrafter
from foredraft.errors import InputError, require_extra

Prompt = str | Sequence[int] | Sequence[Message]

MAX_BATCH = 32


class Engine:
    """Make one with `Engine.load`. Threads may share it; their requests are batched together."""

    def __init__(self, parts: Parts) -> None:
        checkpoint = parts.checkpoint
        self.setup, self.target, self._image_reader = parts.setup, parts.target, parts.image_reader
        self.tokenizer: Tokenizer = checkpoint.tokenizer
        self.end_tokens: Collection[int] = checkpoint.end_tokens
        self.generation_config: Mapping[str, Any] = checkpoint.generation_config
        self.drafters: list[Drafter] = [PredictionDrafter(self.tokenizer.encode), NgramDrafter()]
        for drafter in parts.drafters:
            if drafter.name in (other.name for other in self.drafters):
                raise InputError(f"the drafter's name {drafter.name!r} is taken; choose another")
            self.drafters.append(drafter)
        self.core = Core(self.target, self.drafters, PassCosts.measure(self.target), MAX_BATCH)
        self._lock, self._turnstile = threading.Lock(), threading.Lock()
        self._stepping_thread: int | None = None

    @classmethod
    def load(
        cls,
        model: ModelName,
        draft: ModelName | Drafter | None = None,
        backend: str = "auto",
        weights: str | None = None,
        threads: int | None = None,
        *,
        device: str | None = None,
        draft_weights: str | None = None,
        cache_tokens: int | None = None,
        progress: Callable[[str], None] = lambda stage: None,
    ) -> "Engine":
        """docs/library.md describes the arguments."""
        wishes = Wishes(backend, weights, draft_weights, device, threads, cache_tokens, progress)
        return cls(assemble(model, draft, wishes))

    def encode(self, prompt: Prompt, chat_template_kwargs: Mapping[str, Any] | None = None) -> list[int]:
        """The token ids that the model will read for this prompt."""
        return self._read(prompt, chat_template_kwargs)[0]

    def generate(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        speculation: Speculation | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Reply:
        return self.generate_batch(
            [prompt], [sampling or Sampling()], speculation, chat_template_kwargs=chat_template_kwargs
        )[0]

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | Sequence[Sampling] | None = None,
        speculation: Speculation | Sequence[Speculation] | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Reply]:
        if isinstance(prompts, str):
            raise InputError("generate_batch takes a list of prompts; for one, use generate")
        prompts = list(prompts)
        options = zip(_one_each(sampling, len(prompts)), _one_each(speculation, len(prompts)), strict=True)
        requests = [
            self._request(prompt, *pair, chat_template_kwargs)
            for prompt, pair in zip(prompts, options, strict=True)
        ]
        replies = {request: chunk.reply for request, chunk in self._run(requests) if chunk.reply}
        return [replies[request] for request in requests]

    def stream(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        speculation: Speculation | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Chunk, None, None]:
        """The first token, then a chunk for each round. Closing or dropping the stream cancels it."""
        request = self._request(prompt, sampling, speculation, chat_template_kwargs)
        return (chunk for _, chunk in self._run([request]))

    def clear_cache(self) -> None:
        """Forgets the prefixes of finished requests."""
        self._refuse_reentry()
        with self._lock:
            self.core.scheduler.sweep()
            self.target.clear_cache()
            for drafter in self.drafters:
                drafter.clear_cache()

    def _read(self, prompt: Prompt, arguments: Mapping[str, Any] | None) -> tuple[list[int], Images | None]:
        if isinstance(prompt, str):
            return self.tokenizer.encode_prompt(prompt) if prompt else [], None
        items: list[Any] | None = None
        if isinstance(prompt, Sequence | np.ndarray) and not isinstance(prompt, bytes):
            items = list(prompt)
        if items is None:
            raise InputError(f"a prompt is a string, chat messages or token ids, not {type(prompt).__name__}")
        if not items or not all(isinstance(item, Mapping) for item in items):
            return token_ids("the prompt", items, self.target.vocab_size), None
        if not (parts := image_parts(items)):
            return self.tokenizer.encode(self.tokenizer.render_chat(items, arguments or {})), None
        if self._image_reader is None:
            raise InputError(f"{self.setup.model} reads no images; use a vision-language model")
        require_extra("torch", "reading images", "PIL")
        require_unicode(text := self.tokenizer.render_chat(items, arguments or {}))
        return self._image_reader.read(text, open_images(parts))

    def _request(
        self,
        prompt: Prompt,
        sampling: Sampling | None,
        speculation: Speculation | None,
        chat_template_kwargs: Mapping[str, Any] | None,
    ) -> Request:
        ids, images = self._read(prompt, chat_template_kwargs)
        speculation = speculation or Speculation()
        # A reply to messages starts afresh; any other continues the prompt's text, leading space and all.
        is_chat = bool(ids) and isinstance(prompt[0], Mapping)
        request = Request(
            ids,
            sampling or Sampling(),
            speculation,
            target=self.target,
            drafters=self.drafters,
            end_tokens=self.end_tokens,
            detokenizer=IncrementalDetokenizer(self.tokenizer, () if is_chat else ids),
            images=images,
        )
        require_unicode(speculation.prediction or "")
        return request

    def _run(self, requests: Sequence[Request]) -> Generator[tuple[Request, Chunk], None, None]:
        unfinished = list(requests)
        try:
            for request in requests:
                self.core.add(request)
            while unfinished:
                self._step_for(unfinished)
                for request in [request for request in unfinished if request.outbox or request.error]:
                    while request.outbox:
                        chunk = request.outbox.popleft()
                        if chunk.reply:
                            unfinished.remove(request)
                        yield request, chunk
                    if request.error and request in unfinished:
                        raise request.error
        finally:
            for request in unfinished:
                self.core.cancel(request)
            # Never wait here: the garbage collector may close a stream in the middle of a step.
            if unfinished and self._lock.acquire(blocking=False):
                try:
                    self.core.scheduler.sweep()
                finally:
                    self._lock.release()

    def _step_for(self, requests: Sequence[Request]) -> None:
        self._refuse_reentry()
        with self._turnstile, self._lock:  # a thread that is already waiting goes first
            pass
        with self._lock:
            if not any(request.outbox or request.error for request in requests):
                try:
                    self._stepping_thread = threading.get_ident()
                    self.core.step()
                finally:
                    self._stepping_thread = None

    def _refuse_reentry(self) -> None:
        if self._lock.locked() and self._stepping_thread == threading.get_ident():
            raise InputError("a stop_check or a drafter may not call the engine that is running it")


def _one_each(options: Any, count: int) -> Sequence[Any]:
    if not isinstance(options, Sequence):
        return [options] * count
    if len(options) != count:
        raise InputError(
            f"there are {count} prompts but {len(options)} sets of options; give one, or one each"
        )
    return options
