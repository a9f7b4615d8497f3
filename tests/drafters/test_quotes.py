"""A file that was read in one spelling is drafted when it is written in another."""

import json

import pytest
from support import ROOT, SMALL
from support.toy import ArrayScores, ToyEngine, ToyTarget

from foredraft import Sampling, Speculation
from foredraft.checkpoints.checkpoint import Checkpoint, Description
from foredraft.drafters.ngram import NgramDrafter

LINES = (ROOT / "benchmarks/inventory.txt").read_text(encoding="utf-8").splitlines()
FILE = "\n".join(LINES)
READINGS = {
    "as it is": FILE,
    "cat -n": "\n".join(f"{at:6}\t{line}" for at, line in enumerate(LINES, 1)),
    "colons": "\n".join(f"{at}: {line}" for at, line in enumerate(LINES, 1)),
    "bars": "\n".join(f"{at:3} | {line}" for at, line in enumerate(LINES, 1)),
    "JSON": json.dumps({"output": FILE}),
}
PATCH = "*** Begin Patch\n*** Add File: b.py\n" + "\n".join(f"+{line}" for line in LINES)
WRITINGS = {
    "as it is": f"<parameter=content>\n{FILE}",
    "JSON": json.dumps({"path": "b.py", "content": FILE}),
    "patch": PATCH,
    "patch in JSON": json.dumps({"input": PATCH}),
}


@pytest.mark.parametrize(
    ("reading", "writing"),
    [
        *((reading, "JSON") for reading in READINGS),
        *((reading, writing) for reading in ("cat -n", "JSON") for writing in WRITINGS if writing != "JSON"),
    ],
)
def test_a_quoted_file_is_drafted_across_its_line_breaks(reading, writing, monkeypatch):
    tokenizer = Checkpoint(Description(SMALL)).tokenizer
    prompt, reply = (
        tokenizer.encode(f"Here is a.py:\n{READINGS[reading]}\nCopy it."),
        tokenizer.encode(WRITINGS[writing]),
    )
    text = prompt + reply
    target = ToyTarget(lambda tokens: [text[len(tokens)]], 49152)
    # A row holds only the token that follows, since whole rows of logits would be slow.
    monkeypatch.setattr(
        ArrayScores, "top", lambda scores, rows, k: (scores.rows[rows].astype(int), scores.rows[rows])
    )
    asked = prompt, Sampling(0, max_tokens=len(reply)), Speculation("fixed", depth=50)
    with_quotes, without = (ToyEngine(target, [NgramDrafter(x)]).generate(*asked) for x in (tokenizer, None))
    assert with_quotes.token_ids == reply and with_quotes.stats.rounds < len(LINES) * 2 / 3
    assert reading == writing or with_quotes.stats.rounds < without.stats.rounds / 2
