"""The texts to train on, a batch at a time: the model's own, or those of a data file."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from foredraft.decoding.options import Sampling
from foredraft.engine import MAX_BATCH, Engine
from foredraft.jobs.prompt_file import PromptRecord
from foredraft.training.job import Display
from foredraft.training.openers import Opener, draw_opener

_QUESTION_TOKENS = 72
_PASSAGE_TOKENS = (60, 200)
_ANSWER_TOKENS = 160
_LONGEST = 2048  # tokens that are used of a finished conversation
_SLOT = "<the user's words>"


@dataclass(frozen=True)
class Conversation:
    tokens: list[int]
    prompt_length: int


class ConversationSource(Protocol):
    def batch(self, index: int) -> list[Conversation]:
        """Returns a repeatable batch, empty past the end. Batch 0 is held out, and answered greedily."""


class OwnQuestions:
    """The model asks its own questions, by finishing openers in the user's turn."""

    def __init__(self, engine: Engine, seed: int = 0, arguments: Mapping[str, Any] = {}) -> None:
        """`arguments` are for the chat template."""
        self._engine, self._seed = engine, seed
        self._before, self._after = "", "\n"
        if engine.tokenizer.is_for_chat:
            turn = engine.tokenizer.render_chat([{"role": "user", "content": _SLOT}], arguments)
            self._before, _, self._after = turn.partition(_SLOT)

    def batch(self, index: int) -> list[Conversation]:
        rng = random.Random(f"{self._seed} {index}")
        questions = self.finish([draw_opener(rng) for _ in range(MAX_BATCH)], rng)
        return _answer(self._engine, questions, rng, greedy=index == 0)

    def finish(
        self,
        openers: Sequence[Opener],
        rng: random.Random,
        passage_tokens: tuple[int, int] = _PASSAGE_TOKENS,
        question_ends: str = "?",
    ) -> list[list[int]]:
        """A prompt for each opener that the model makes a whole question of.

        A question that runs on is cut at the last of the characters in `question_ends`.
        """
        engine, tokenizer = self._engine, self._engine.tokenizer
        encode_start = tokenizer.encode if tokenizer.is_for_chat else tokenizer.encode_prompt
        starts = [encode_start(self._before + opener.start) for opener in openers]
        lengths = [passage_tokens if opener.task else (3, _QUESTION_TOKENS) for opener in openers]
        options = [
            Sampling(0.9, top_k=50, seed=rng.getrandbits(32), min_tokens=least, max_tokens=most)
            for least, most in lengths
        ]
        questions = []
        for opener, start, reply in zip(openers, starts, engine.generate_batch(starts, options), strict=True):
            finished = reply.finish_reason == "stop"
            marks = "." if opener.task else question_ends
            words = reply.token_ids[:-1] if finished else self._whole_sentences(reply.token_ids, marks)
            ending = f"\n\n{opener.task}{self._after}" if opener.task else self._after
            question = [*start, *words, *tokenizer.encode(ending)]
            if words and len(question) < engine.target.context_length - 1:
                questions.append(question)
        # A base model finishes no turn, and simply goes on from the openers.
        return questions or starts

    def _whole_sentences(self, tokens: list[int], marks: str) -> list[int]:
        """Cuts a text after the last token that ends with one of these characters."""
        decode = self._engine.tokenizer.decode
        ends = [place for place, token in enumerate(tokens, 1) if decode([token]).endswith(tuple(marks))]
        return tokens[: max(ends, default=0)]


class DataFile:
    """Prompts are answered by the model; conversations that end with an answer are used as they are."""

    def __init__(self, engine: Engine, records: Sequence[PromptRecord], seed: int, display: Display) -> None:
        self._engine, self._seed = engine, seed
        for number, record in enumerate(records):  # the ids are not kept: a large file may go mostly unused
            if number % 100 == 0:
                display.advance("Checking the data", number / len(records))
            self._encode(record)
        records = random.Random(seed).sample(records, len(records))
        held_out = min(MAX_BATCH, -(-len(records) // 10))
        self._batches = [records[:held_out]]
        self._batches += [records[at : at + MAX_BATCH] for at in range(held_out, len(records), MAX_BATCH)]

    def batch(self, index: int) -> list[Conversation]:
        texts = list(map(self._encode, self._batches[index])) if index < len(self._batches) else []
        finished = [text for text in texts if index and len(text.tokens) > text.prompt_length]
        prompts = [text.tokens[: text.prompt_length] for text in texts if text not in finished]
        rng = random.Random(f"{self._seed} {index}")
        return finished + _answer(self._engine, prompts, rng, greedy=index == 0)

    def _encode(self, record: PromptRecord) -> Conversation:
        messages, context = record.messages, self._engine.target.context_length
        finished = len(messages) > 1 and messages[-1]["role"] == "assistant"
        first_answer = next((i for i, m in enumerate(messages) if i and m["role"] == "assistant"), None)
        prompt = replace(record, messages=messages[: first_answer if finished else None]).encode(self._engine)
        if not finished:
            return Conversation(prompt, len(prompt))
        with record.blamed():
            whole = self._engine.encode(messages, {"add_generation_prompt": False})
        return Conversation(whole[: min(context, max(_LONGEST, len(prompt)))], len(prompt))


def _answer(engine: Engine, prompts: list[list[int]], rng: random.Random, greedy: bool) -> list[Conversation]:
    temperatures = [0 if greedy or place % 2 else 0.8 for place in range(len(prompts))]
    options = [
        Sampling(temperature, top_k=50, seed=rng.getrandbits(32), max_tokens=_ANSWER_TOKENS)
        for temperature in temperatures
    ]
    replies = engine.generate_batch(prompts, options)
    return [
        Conversation(prompt + reply.token_ids, len(prompt))
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
