import json
import math
from pathlib import Path
from typing import Annotated

import typer

from foredraft.cli.attachments import Attachment
from foredraft.cli.flags import ModelFlags
from foredraft.cli.terminal import progress_bar
from foredraft.errors import InputError

_WINDOW = 2048


def score(
    model: ModelFlags,
    file: Annotated[Path, typer.Argument(help="A text file, or - for standard input.")],
    window: Annotated[
        int | None, typer.Option(min=2, help=f"Tokens scored together. Default: {_WINDOW}, or what fits.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Print a text's perplexity. Lower is better: use it to compare weight formats."""
    from foredraft.jobs.perplexity import windows

    text = Attachment.read(file).text
    engine = model.load(drafts=False)
    most = engine.target.context_length - 1
    if window and window > most:
        raise InputError(f"--window may be {most} at most, for this model and cache")
    window = window or min(_WINDOW, most)
    runs, total, count = windows(engine, text, window), 0.0, 0
    with progress_bar() as progress:
        task = progress.add_task("Scoring", total=sum(len(run) - 1 for run in runs))
        progress.refresh()
        for run in runs:
            scored = [token.logprob for token in engine.score(run)]
            total, count = total + math.fsum(scored), count + len(scored)
            progress.update(task, completed=count, refresh=True)
    perplexity, setup = math.exp(min(-total / count, 700)), engine.setup
    result = {"perplexity": perplexity, "tokens": count, "logprob": total, "window": window}
    if as_json:
        print(json.dumps({"format_version": 1, **result, "model": setup.model, "weights": setup.weights}))
    else:
        print(f"perplexity {perplexity:.4f} over {count} tokens, with {setup.weights} weights")
