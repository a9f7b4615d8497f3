"""The README that is saved with a head."""

import html
import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

from foredraft.models.eagle3_config import Eagle3Config


def model_card(record: Mapping[str, Any], config: Eagle3Config) -> str:
    model, curve = record["model"], record["curve"]
    base = f"base_model: {json.dumps(model)}\n" if re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) else ""
    texts = "a data file" if record["data"] else "questions and answers that the model wrote itself"
    points = "\n".join(
        f"| {point['minutes']:.1f} | "
        + " | ".join(f"{share:.1%}" for share in point["acceptance_by_depth"])
        + " |"
        for point in curve
    )
    command = html.escape(f"foredraft chat --model {shlex.quote(model)} --draft THIS_FOLDER", quote=False)
    return f"""\
---
{base}library_name: speculators
tags: [eagle3, speculative-decoding, foredraft]
---

# An EAGLE-3 draft head

It guesses tokens for one model, which checks them, so it changes the speed and not the text.

<pre>{command}</pre>

foredraft trained it on {record["corpus_tokens"]:,} tokens from {texts}. It reads the inputs of layers
{", ".join(map(str, config.captures))}, drafts from {config.draft_vocab_size:,} tokens, and has learnt to look
{config.trained_length} tokens back. Its output layer derives from the model's, whose licence applies.

The share of greedy rounds that accept a draft at each depth, on held-out prompts:

| Minutes | 1 | 2 | 3 |
|---|---|---|---|
{points}
"""
