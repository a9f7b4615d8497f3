"""`foredraft train`: distils a draft model, or trains a head."""

import json
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foredraft.cli.flags import flag, model_flag
from foredraft.cli.terminal import inert, notes, progress_bar
from foredraft.errors import require_extra
from foredraft.training.job import Job

if TYPE_CHECKING:
    from rich.progress import Progress

_LOG_SECONDS = 60  # between lines of progress, where there is no terminal to draw a bar on


class _Display:
    def __init__(self, progress: "Progress") -> None:
        self._progress, self._logged = progress, time.monotonic()
        self._task = progress.add_task("Starting")

    def say(self, line: str) -> None:
        notes.print(inert(line))

    def advance(self, stage: str, share: float) -> None:
        self._progress.update(self._task, description=stage, completed=100 * share, refresh=True)
        if not notes.is_terminal and time.monotonic() - self._logged > _LOG_SECONDS:
            self._logged = time.monotonic()
            self.say(f"{stage} ({share:.0%})")


def train(
    model: Annotated[str, model_flag("The model to draft for: a hub id, folder, GGUF file or Ollama name.")],
    kind: Annotated[
        str, typer.Option(help="draft distils a small model; eagle3 and mtp are heads.")
    ] = Job.kind,
    out: Annotated[
        Path | None, flag("The result's folder. Default, for a draft: where --draft auto finds it.")
    ] = None,
    data: Annotated[Path | None, flag("Prompts, conversations or answers. Default: the model's own.")] = None,
    draft: Annotated[str, flag("For a draft: the small model to start from. Default: auto's.")] = Job.draft,
    history: Annotated[bool, flag("For a draft: learn from the stored history.", "--history")] = False,
    cache_dir: Annotated[str | None, flag("Where that is stored. Default: FOREDRAFT_CACHE_DIR.")] = None,
    heads: Annotated[int, typer.Option(help="For mtp: one for each draft step.")] = Job.heads,
    minutes: Annotated[float, typer.Option(help="For writing texts and training together.")] = Job.minutes,
    tokens: Annotated[
        int, typer.Option(help="The corpus's greatest size, which sets the disk needed.")
    ] = Job.tokens,
    epochs: Annotated[
        int | None, flag("The most passes over the corpus. Default: 3, or 6 for a head.")
    ] = None,
    weights: Annotated[str, typer.Option(help="The model's format: bf16, q8, q6 or q4.")] = "q8",
    threads: Annotated[int | None, typer.Option(help="Default: the physical cores available.")] = None,
    seed: Annotated[int, typer.Option(help="Chooses the texts and the first weights.")] = 0,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier result or run.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print training.json.")] = False,
) -> None:
    """Teach a small model or a new head to draft for a model. The same command resumes a killed run."""
    job = Job(
        *(model, out, data, minutes, tokens, epochs, weights, threads, seed, overwrite, kind, heads),
        *(draft, history, cache_dir),
    )
    require_extra("train", "training", "torch", *["transformers"] * (kind == "draft"))
    with progress_bar() as progress:
        record = _run(job, _Display(progress))
    if as_json:
        print(json.dumps(record))
    if record.get("kept") is False:
        raise typer.Exit(1)
    named = ["--draft", str(out)] if out else []
    notes.print(inert(f"Saved. Try: {shlex.join(['foredraft', 'bench', '--model', model, *named])}"))


def _run(job: Job, display: _Display) -> dict[str, Any]:
    # PyTorch and transformers are slow to import.
    if job.kind == "draft":
        from foredraft.training.draft.distil import distil

        return distil(job, display)
    from foredraft.training.train import train as train_head

    return train_head(job, display)
