"""The public API: loads the models, and drives the decode loop for callers."""

import asyncio
import os
from collections.abc import (
    AsyncGenerator,
    Callable,
    Collection,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import aclosing, closing
from functools import cache
from typing import Any, Self, TypedDict, TypeVar, Unpack

from foredraft.cache.cache_dir import DEFAULT_GB
from foredraft.chat.requests import Prompt, RequestMaker
from foredraft.chat.rules import ReplyRules, ToolChoice, Tools
from foredraft.decoding.async_requests import AsyncRequests
from foredraft.decoding.core import Core
from foredraft.decoding.drafter import Drafter
from foredraft.decoding.options import Sampling, Speculation
from foredraft.decoding.reply import Chunk, Reply, TokenLogprobs
from foredraft.decoding.request import Request
from foredraft.decoding.scoring import ScoringRequest
from foredraft.decoding.shared_core import RequestSet, SharedCore
from foredraft.drafters.grammar import GrammarDrafter
from foredraft.drafters.ngram import NgramDrafter
from foredraft.drafters.prediction import PredictionDrafter
from foredraft.errors import InputError
from foredraft.loading.build import EngineParts, assemble
from foredraft.loading.options import Corpus, LoadOptions, ModelName
from foredraft.text.tokenizer import Tokenizer

MAX_BATCH = 32

Item = TypeVar("Item")


class ChatOptions(TypedDict, total=False):
    """The keyword arguments that go with a prompt of chat messages."""

    chat_template_kwargs: Mapping[str, Any] | None
    tools: Tools
    tool_choice: ToolChoice


class Engine:
    """A loaded model and its drafters, from `Engine.load`. All threads' requests are batched together."""

    def __init__(self, parts: EngineParts) -> None:
        self.checkpoint = checkpoint = parts.checkpoint
        self.setup, self.target = parts.setup, parts.target
        self.model_context_length = parts.model_context_length
        self.has_general_drafter = parts.has_general_drafter
        self.tokenizer: Tokenizer = checkpoint.tokenizer
        self.end_tokens: Collection[int] = checkpoint.end_tokens
        self.generation_config: Mapping[str, Any] = checkpoint.generation_config
        prediction = PredictionDrafter(self.tokenizer.encode)
        self.chat = RequestMaker(parts, prediction)
        self.drafters: list[Drafter] = [prediction, GrammarDrafter(), NgramDrafter(self.tokenizer)]
        for drafter in parts.drafters:
            if drafter.name in (other.name for other in self.drafters):
                raise InputError(f"the drafter's name {drafter.name!r} is taken; choose another")
            self.drafters.append(drafter)
        self.core = Core(self.target, self.drafters, parts.costs, MAX_BATCH)
        self._shared = SharedCore(self.core, survives_fork=parts.survives_fork)
        self._async_requests = AsyncRequests(self.request_set())
        self._resources = parts.resources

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
        kv_cache: str = "f16",
        cache_dir: str | os.PathLike[str] | None = None,
        cache_dir_gb: float = DEFAULT_GB,
        history: bool | None = False,
        corpus: Corpus = None,
        chat_template: str | os.PathLike[str] | None = None,
        mmproj: str | os.PathLike[str] | None = None,
        progress: Callable[[str], None] = lambda stage: None,
    ) -> "Engine":
        """Loads a model, and any drafter for it. docs/library.md describes the arguments."""
        options = LoadOptions(
            backend,
            weights,
            draft_weights,
            device,
            threads,
            cache_tokens,
            progress,
            kv_cache=kv_cache,
            cache_dir=cache_dir,
            cache_dir_gb=cache_dir_gb,
            history=history,
            corpus=corpus,
            chat_template=chat_template,
            mmproj=mmproj,
        )
        return cls(assemble(model, draft, options))

    def close(self) -> None:
        """Gives back its memory, threads and files. Requests that are under way fail."""
        self._shared.close()
        self._resources.close()
        self.drafters, self.chat.image_reader = [], None
        vars(self).pop("core", None)
        vars(self.chat).pop("grammars", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def takes_images(self) -> bool:
        return self.chat.image_reader is not None

    def encode(self, prompt: Prompt, chat_template_kwargs: Mapping[str, Any] | None = None) -> list[int]:
        """The token ids that the model will be given for this prompt."""
        self._shared.require_open()
        return self.chat.prepare(prompt, chat_template_kwargs).ids

    def generate(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        speculation: Speculation | None = None,
        **options: Unpack[ChatOptions],
    ) -> Reply:
        """The whole reply to one prompt."""
        return self._reply(self.request(prompt, sampling, speculation, **options))

    def stream(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        speculation: Speculation | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[Chunk, None, None]:
        """The first token, then a chunk for each round. Closing or dropping the stream cancels it."""
        return (chunk for _, chunk in self.run([self.request(prompt, sampling, speculation, **options)]))

    async def agenerate(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        speculation: Speculation | None = None,
        **options: Unpack[ChatOptions],
    ) -> Reply:
        """`generate` for asyncio. Cancelling the task cancels the request."""
        (reply,) = [c.reply async for c in self.astream(prompt, sampling, speculation, **options) if c.reply]
        return reply

    async def astream(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        speculation: Speculation | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[Chunk, None]:
        """`stream` for asyncio. Closing the stream, or cancelling its task, cancels the request."""
        request = await asyncio.to_thread(self.request, prompt, sampling, speculation, **options)
        async with aclosing(self._async_requests.stream(request)) as chunks:
            async for chunk in chunks:
                yield chunk

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | Sequence[Sampling] | None = None,
        speculation: Speculation | Sequence[Speculation] | None = None,
        *,
        return_exceptions: bool = False,
        on_reply: Callable[[int, Any], object] = lambda index, reply: None,
        **options: Unpack[ChatOptions],
    ) -> list[Any]:
        """A `Reply` for each prompt, in order. `on_reply` gets each one, with its index, as it ends.

        With `return_exceptions`, a prompt that fails has its error in place of a reply, and stops no other.
        """
        if isinstance(prompts, str):
            raise InputError("generate_batch takes a list of prompts; for one, use generate")
        prompts = list(prompts)
        samplings, speculations = _one_each(sampling, len(prompts)), _one_each(speculation, len(prompts))

        @cache
        def request(index: int) -> Request:
            return self.request(prompts[index], samplings[index], speculations[index], **options)

        for index in range(0 if return_exceptions else len(prompts)):
            request(index)  # so that a bad prompt fails before any decoding
        replies: list[Any] = [None] * len(prompts)
        with closing(self.as_completed(range(len(prompts)), request)) as endings:
            for index, ending in endings:
                if isinstance(ending, BaseException) and not return_exceptions:
                    raise ending
                replies[index] = ending
                on_reply(index, ending)
        return replies

    def _reply(self, request: Request) -> Reply:
        (reply,) = [chunk.reply for _, chunk in self.run([request]) if chunk.reply]
        return reply

    def score(
        self, prompt: Prompt, logprobs: int = 0, *, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> list[TokenLogprobs]:
        """The logprob of each prompt token after the first, with the `logprobs` likeliest in its place."""
        ids, images, *_ = self.chat.prepare(prompt, chat_template_kwargs)
        if images:
            raise InputError("a prompt with images cannot be scored; leave them out")
        self._reply(request := ScoringRequest(ids, logprobs, self.target, self.tokenizer))
        return request.scored

    def clear_cache(self) -> None:
        """Forgets the prefixes of finished requests, but not those in `cache_dir`."""
        with self._shared.between_steps():
            self.target.clear_cache()
            for drafter in self.drafters:
                drafter.clear_cache()

    def request(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        speculation: Speculation | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools = None,
        tool_choice: ToolChoice = None,
    ) -> Request:
        """A checked request, for callers that hand it to `run` or to a `request_set` themselves."""
        self._shared.require_open()
        sampling, speculation = sampling or Sampling(), speculation or Speculation()
        if not isinstance(sampling, Sampling) or not isinstance(speculation, Speculation):
            raise InputError("a prompt's options are a Sampling, then a Speculation")
        prepared = self.chat.prepare(
            prompt, chat_template_kwargs, ReplyRules.of(sampling, tools, tool_choice)
        )
        return self.chat.requests(prepared, [sampling], speculation)[0]

    def run(self, requests: Iterable[Request]) -> Generator[tuple[Request, Chunk], None, None]:
        """The chunks of these requests. The first error, or closing the generator, cancels the rest."""
        with self.request_set() as started:
            for request in requests:
                started.add(request)
            while started.unfinished:
                for request, outcome in started.advance():
                    if isinstance(outcome, BaseException):
                        raise outcome
                    yield request, outcome

    def as_completed(
        self, items: Iterable[Item], make_request: Callable[[Item], Request]
    ) -> Generator[tuple[Item, Reply | BaseException], None, None]:
        """Each item with its reply or its error, as they end. A request is made when its turn is near."""
        item_of, group = dict[Request, Item](), object()
        with self.request_set() as started:

            def endings() -> Iterator[tuple[Item, Reply | BaseException]]:
                for request, outcome in started.advance():
                    if ending := outcome if isinstance(outcome, BaseException) else outcome.reply:
                        yield item_of.pop(request), ending

            for item in items:
                try:
                    request = make_request(item)
                except InputError as error:
                    yield item, error
                    continue
                item_of[request], request.group = item, group
                started.add(request)
                # Every step scans the started requests, so only two batches of them start at a time.
                while len(started.unfinished) >= 2 * MAX_BATCH:
                    yield from endings()
            while started.unfinished:
                yield from endings()

    def request_set(self) -> RequestSet:
        """An empty set of requests, for a caller that adds and cancels them as it goes."""
        return RequestSet(self._shared)

    def occupancy(self) -> tuple[dict[str, int], Mapping[str, int]]:
        """How many requests are running and waiting, and the KV cache's pages by their state."""
        with self._shared.between_steps():
            running, waiting = len(self.core.scheduler.running), len(self.core.scheduler.waiting)
            return {"running": running, "waiting": waiting}, self.target.index.page_counts()

    def limit_pauses(self, seconds: float) -> None:
        """Keeps each pass that prefills a prompt about this short while other requests are decoding."""
        self.core.scheduler.max_pause = seconds


def _one_each(options: Any, count: int) -> Sequence[Any]:
    if not isinstance(options, Sequence):
        return [options] * count
    if len(options) != count:
        raise InputError(f"there are {count} prompts but {len(options)} sets of options; give 1 or {count}")
    return options
