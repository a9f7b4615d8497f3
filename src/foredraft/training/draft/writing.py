"""The first stage of distilling: the target answers prompts, for as long as training can use more text."""

import random
import time
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from foredraft.decoding.options import Sampling
from foredraft.engine import Engine
from foredraft.jobs.prompt_file import PromptRecord
from foredraft.training.conversations import OwnQuestions
from foredraft.training.draft.texts import CHOICES, LabelledText, make_shard, read_shard
from foredraft.training.job import Display, Job
from foredraft.training.openers import draw_opener, draw_rare_openers
from foredraft.training.run_folder import RunFolder
from foredraft.training.shards import read_array

BATCH = 16  # enough rows to keep a CPU busy, and few enough that a killed run loses little
_REPLY_TOKENS = 256
_LEAST_REPLY_TOKENS = 32  # that are written even when the time is up
_PASSAGE_TOKENS = (40, 80)  # in a prompt. They are not learnt, and longer ones took a quarter of the time.
_QUESTION_ENDS = "?.？。"  # noqa: RUF001 (Chinese has its own; most requests for code end with a full stop)
_OTHER_MODE_EVERY = 3  # batches. The rest reason, or do not, as the template does by default.
_TEMPERATURE = 0.8  # of every second reply, for variety. The others are greedy.
_TRAINING_FOR_WRITING = 0.5  # seconds that are set aside for each one of writing,
_PLANNED_PASSES = 2  # if that is enough for one pass, and no more than for this many

Prompts = Callable[[int], list[list[int]]]  # gives a repeatable batch by its number, or none past the end


def reasoning_modes(engine: Engine) -> list[dict[str, Any]]:
    """The chat template's arguments for its usual way to answer, and for the other if it has a switch."""
    question = [{"role": "user", "content": "Hello"}]
    switches = [{"enable_thinking": on} for on in (True, False)] if engine.tokenizer.is_for_chat else []
    return [{}, *[x for x in switches if engine.encode(question, x) != engine.encode(question)][:1]]


def prompt_batches(engine: Engine, records: Sequence[PromptRecord] | None, seed: str) -> Prompts:
    """Batches of these records' prompts or, if there is no file of them, of the target's own questions."""
    modes = reasoning_modes(engine)
    rare_batch = 0 if modes[-1].get("enable_thinking") else 1  # of every three, one that does not reason
    shuffled = random.Random(seed).sample(records or (), len(records or ()))

    def batch(index: int) -> list[list[int]]:
        arguments = modes[-1 if index % _OTHER_MODE_EVERY == 1 else 0]
        if records is not None:
            return [x.encode(engine, arguments) for x in shuffled[index * BATCH : (index + 1) * BATCH]]
        rng = random.Random(f"{seed} {index}")
        # A reply that reasons does so in English prose, and is cut before any code or other language.
        openers = draw_rare_openers(rng)[:BATCH] if index % _OTHER_MODE_EVERY == rare_batch else []
        openers += [draw_opener(rng) for _ in range(BATCH - len(openers))]
        rng.shuffle(openers)  # a place decides whether a text is sampled, and whether it is held out
        questions = OwnQuestions(engine, arguments=arguments)
        return questions.finish(openers, rng, _PASSAGE_TOKENS, _QUESTION_ENDS)

    return batch


class Writer:
    """Adds shards of texts to a run. Its clock goes on from that of the last shard."""

    def __init__(self, run: RunFolder, job: Job, seconds_to_learn: float, display: Display) -> None:
        """`seconds_to_learn` is what one pass of the second stage takes for each token."""
        self._run, self._job, self._seconds_to_learn, self._display = run, job, seconds_to_learn, display
        shards = run.shards()
        self._tokens = sum(len(text.choices) for path in shards for text in read_shard(path))
        self._began = time.monotonic() - (float(read_array(shards[-1], "seconds")[0]) if shards else 0)

    def add(self, texts: Sequence[LabelledText]) -> None:
        self._run.add_shard(make_shard(texts, time.monotonic() - self._began))
        self._tokens += sum(len(text.choices) for text in texts)

    def write(self, engine: Engine, prompts: Prompts, first: int, seed: str) -> None:
        """Answers batches of prompts, from that number on."""
        for index in count(first):
            # With less than a third of a batch's time left, its prompts would take most of that.
            shards = len(self._run.shards())
            if (shards and self._progress(0) * (1 + 1 / (3 * shards)) >= 1) or not (batch := prompts(index)):
                return
            self.add(self._answer(engine, batch, random.Random(f"{seed} {index} answers")))

    def _progress(self, fresh_tokens: int) -> float:
        tokens = self._tokens + fresh_tokens
        writing, one_pass = time.monotonic() - self._began, tokens * self._seconds_to_learn
        # New text teaches more than a second pass, so passes are repeated only where writing is dear.
        most_passes = min(_PLANNED_PASSES, self._job.most_epochs)
        training = min(max(_TRAINING_FOR_WRITING * writing, one_pass), most_passes * one_pass)
        return max((writing + training) / (60 * self._job.minutes), tokens / self._job.tokens)

    def _answer(self, engine: Engine, prompts: list[list[int]], rng: random.Random) -> list[LabelledText]:
        written = count(1)

        def is_late(reply: list[int]) -> bool:
            progress = self._progress(fresh := next(written))
            if fresh % 64 == 1:
                self._display.advance(f"Writing texts: {self._tokens + fresh:,} tokens", min(progress, 1))
            return progress >= 1 and len(reply) >= _LEAST_REPLY_TOKENS

        options = [
            Sampling(
                _TEMPERATURE * (place % 2),
                top_k=CHOICES,
                seed=rng.getrandbits(32),
                max_tokens=_REPLY_TOKENS,
                logprobs=CHOICES,
                stop_check=is_late,
            )
            for place in range(len(prompts))
        ]
        return list(map(LabelledText.written, prompts, engine.generate_batch(prompts, options)))
