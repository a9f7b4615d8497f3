"""What a small model gains from `foredraft train --kind draft`, beside the same model untrained."""

import json
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path

import tokenizers

from benchmarks.auto_draft import DIRECT, NO_SIBLING
from benchmarks.common import AUTO, LARGE, PLAIN, SMALL, Options, Result, is_short
from benchmarks.replay import Replies, save_stand_in, tokens_a_round
from benchmarks.shortlist import GRANITE, PROMPTS
from benchmarks.turns import Way, take_turns
from foredraft import Engine, Sampling, Speculation
from foredraft.backends.native.backend import NativeBackend
from foredraft.backends.native.processor import open_processor
from foredraft.checkpoints.checkpoint import Description
from foredraft.decoding.core import Core
from foredraft.drafters.ngram import NgramDrafter
from foredraft.jobs.prompt_file import read_prompts
from foredraft.loading.build import assemble
from foredraft.loading.draft_kinds import draft_loader
from foredraft.loading.options import LoadOptions

_THREE_DRAFTS = Speculation("fixed", depth=3)


def _drafting(engine: Engine, name: str, options: LoadOptions) -> Way:
    """A way of answering with the engine's model and a drafter of its own, under default settings."""
    backend = NativeBackend(options)
    target = backend.describe(engine.checkpoint.description)
    loader = draft_loader(name, Description(name), engine.checkpoint.description)
    loader.check(target), loader.size(backend), loader.open(backend, target.ends())
    drafters = [NgramDrafter(engine.tokenizer), *loader.load(backend, engine.target, engine.checkpoint, 8192)]
    return Way(Core(engine.target, drafters, deepcopy(engine.core.planner.costs), 1), AUTO, 0)


def _race(engine: Engine, prompts: Sequence[list[int]], ways: Mapping[str, Way]) -> tuple[Result, Replies]:
    """Times decoding. The model has read each prompt beforehand, and each drafter reads it in its own."""
    replies, totals = [], {name: Counter[str]() for name in ways}
    for index, prompt in enumerate(prompts):
        engine.generate(prompt, Sampling(0, max_tokens=1))
        take_turns(
            list(ways.values())[:: -1 if index % 2 else 1], engine, [prompt], Sampling(0, max_tokens=256)
        )
        replies.append((prompt, ways["plain"].requests[0].output))
        for name, way in ways.items():
            stats = way.requests[0].stats
            totals[name].update(rounds=stats.rounds, drafted=stats.drafted, drafting=stats.seconds["draft"])
    decoded = sum(len(reply) - 1 for _, reply in replies)
    return {
        name: {
            "tokens_per_second": decoded / way.seconds,
            "speedup": ways["plain"].seconds / way.seconds,
            "tokens_per_round": decoded / totals[name]["rounds"],
            "drafts_per_round": totals[name]["drafted"] / totals[name]["rounds"],
            "share_spent_drafting": totals[name]["drafting"] / way.seconds,
        }
        for name, way in ways.items()
    }, replies


def _direct_replies(engine: Engine, questions: Sequence[str]) -> Replies:
    prompts = [engine.encode([{"role": "user", "content": text}], DIRECT) for text in questions]
    replies = engine.generate_batch(prompts, Sampling(0, max_tokens=128), PLAIN)
    return [(prompt, reply.token_ids) for prompt, reply in zip(prompts, replies, strict=True)]


def _short_questions(options: Options) -> list[str]:
    return [x.messages[0]["content"] for x in read_prompts(options.prompts) if is_short(x.messages)]


def _replayed(engine: Engine, options: Options, kinds: Mapping[str, Replies]) -> Result:
    """For each kind of reply, each drafter's tokens a round with three drafts."""
    files = engine.tokenizer.files()
    pipeline = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode())
    with tempfile.TemporaryDirectory() as folder:
        save_stand_in(Path(folder), pipeline, json.loads(files["tokenizer_config.json"]))
        return {
            kind: {
                draft: tokens_a_round(folder, draft, replies, _THREE_DRAFTS)
                for draft in (SMALL, *map(str, options.drafters))
            }
            for kind, replies in kinds.items()
        }


def measure(options: Options) -> Result:
    """Races the drafter that `auto` takes for SmolLM3-3B, and then replays replies for each `--drafter`."""
    loading = LoadOptions(weights="q4", threads=options.threads, processor=open_processor(options.threads))
    engine = Engine(assemble(NO_SIBLING, "auto", loading))
    ways = {
        "plain": Way(Core(engine.target, [], deepcopy(engine.core.planner.costs), 1), PLAIN, 0),
        "untrained": _drafting(engine, SMALL, loading),
        "auto": Way(engine.core, AUTO, 0),
    }
    race, reasoned = _race(engine, [engine.encode(x.messages) for x in read_prompts(options.prompts)], ways)
    kinds = {
        "no reasoning": _short_questions(options),
        "code": PROMPTS["code"],
        "Chinese": PROMPTS["Chinese"],
    }
    direct = {kind: _direct_replies(engine, questions) for kind, questions in kinds.items()}
    replayed = _replayed(engine, options, {"reasoning": reasoned, **direct})
    return {"auto": engine.setup.draft, "race": race, "three drafts": replayed}


def _replay_only(model: str, options: Options) -> Result:
    with Engine.load(model, threads=options.threads) as engine:
        replies = _direct_replies(engine, _short_questions(options))
        return {"three drafts": _replayed(engine, options, {"short prompts": replies})}


def measure_sibling(options: Options) -> Result:
    return _replay_only(LARGE, options)


def measure_granite(options: Options) -> Result:
    return _replay_only(GRANITE, options)
