"""The README that is saved with a head or a distilled drafter."""

import html
import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

from foredraft.training.shards import TRAINED_LENGTH
from foredraft.training.student import Design

_OWN_TEXTS = "questions and answers that the model wrote itself"


def model_card(record: Mapping[str, Any], design: Design, draft_vocab_size: int) -> str:
    texts = "a data file" if record["data"] else _OWN_TEXTS
    origin = f"""\
foredraft trained it on {record["corpus_tokens"]:,} tokens from {texts}. It reads
{design.reads}, drafts from {draft_vocab_size:,} tokens, and has learnt to look
{TRAINED_LENGTH} tokens back. Its output layer derives from the model's, whose licence applies."""
    return _card(record, design.title, design.tag, origin)


def distilled_card(record: Mapping[str, Any]) -> str:
    texts = "private text, which it may repeat" if record["private"] else _OWN_TEXTS
    origin = f"""\
It is <code>{html.escape(record["draft"])}</code>, whose licence applies, after foredraft trained it on
{record["corpus_tokens"]:,} tokens from {texts}."""
    return _card(record, "A distilled draft model", "distillation", origin)


def _card(record: Mapping[str, Any], title: str, tag: str, origin: str) -> str:
    model, curve = record["model"], record["curve"]
    base = f"base_model: {json.dumps(model)}\n" if re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) else ""
    points = "\n".join(map(_table_row, curve))
    command = html.escape(f"foredraft chat --model {shlex.quote(model)} --draft THIS_FOLDER", quote=False)
    return f"""\
---
{base}tags: [{tag}, speculative-decoding, foredraft]
---

# {title}

It guesses tokens for one model, which checks them, so it changes the speed and not the text.

<pre>{command}</pre>

{origin}

The share of greedy rounds that accept a draft at each depth, on held-out prompts:

| Minutes | 1 | 2 | 3 |
|---|---|---|---|
{points}
"""


def _table_row(point: Mapping[str, Any]) -> str:
    shares = " | ".join(f"{share:.1%}" for share in point["acceptance_by_depth"])
    return f"| {point['minutes']:.1f} | {shares} |"
