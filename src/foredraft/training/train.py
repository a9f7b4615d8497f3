"""Trains a head within a time limit: writes a corpus, fits the head to it, and saves it."""

import hashlib
import math
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from ml_dtypes import bfloat16

from foredraft.backends.native.hardware import open_processor
from foredraft.backends.native.loader import load_models
from foredraft.backends.native.ops import check_weight_format
from foredraft.backends.native.target import NativeTarget
from foredraft.backends.torch.ops import best_device
from foredraft.checkpoints.checkpoint import Checkpoint, Description
from foredraft.checkpoints.files import json_bytes, save
from foredraft.engine import Engine, Setup
from foredraft.errors import InputError
from foredraft.export.layouts import speculators_files
from foredraft.models.eagle3_checkpoint import EMBEDDING
from foredraft.models.llama_config import LlamaConfig, read_llama_config
from foredraft.prompt_file import PromptRecord, read_prompts
from foredraft.training.card import model_card
from foredraft.training.conversations import DataFile, OwnQuestions, Source
from foredraft.training.optimizer import Optimizer, Recipe
from foredraft.training.run_folder import FORMAT_VERSION, RunFolder
from foredraft.training.shards import Corpus, bytes_per_row, make_shard, read_array
from foredraft.training.start import (
    Sample,
    captures_for,
    choose_vocabulary,
    fitted_start,
    new_config,
    random_start,
)
from foredraft.training.student import VOCABULARY, Student

_WRITING_SHARE = {True: 0.45, False: 0.85}  # of the time, by whether the head too is on the CPU
_RECIPE = Recipe()
_REPORTS = 10
_LEAST_REPORT_SECONDS = 30  # apart, so that judging takes little of a short run
_CHECKPOINT_SECONDS = 120


@dataclass(frozen=True)
class Job:
    """docs/heads.md describes the fields, as the flags of `foredraft train`."""

    model: str
    out: Path
    data: Path | None = None
    minutes: float = 60
    tokens: int = 500_000
    epochs: int = 6  # more would only memorise a small corpus
    weights: str = "q8"
    threads: int | None = None
    seed: int = 0
    overwrite: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.minutes < math.inf or min(self.tokens, self.epochs) < 1:
            raise InputError("--minutes, --tokens and --epochs must be positive numbers")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"--seed must be from 0 to {2**32 - 1}")
        check_weight_format("weights", self.weights)


class Display(Protocol):
    def say(self, line: str) -> None: ...

    def advance(self, stage: str, share: float) -> None: ...


class Silent:
    def say(self, line: str) -> None:
        pass

    def advance(self, stage: str, share: float) -> None:
        pass


def train(job: Job, display: Display) -> dict[str, Any]:
    """Returns the record that it saves as training.json."""
    records = read_prompts(job.data) if job.data else []
    if len(records) == 1:
        raise InputError(f"{job.data} holds one prompt; training needs two or more, so that one is held out")
    digest = hashlib.sha256(json_bytes([record.messages for record in records])).hexdigest()[:16]
    settings = {
        "model": job.model,
        "data": digest if records else None,
        "weights": job.weights,
        "seed": job.seed,
    }
    run = RunFolder(job.out, settings, job.overwrite)
    checkpoint = Checkpoint(Description(job.model))
    _state_disk(job, read_llama_config(checkpoint.config, checkpoint.name), run, display)
    engine, target = load_target(checkpoint, job.weights, job.threads, display)
    source = _source(engine, records, job.seed)

    with run:
        device = best_device()
        torch.set_num_threads(engine.setup.threads)
        torch.manual_seed(job.seed)
        if run.resumes:
            display.say(f"Going on with the unfinished run in {job.out}")
        if (start := run.load("start")) is None:
            write_corpus(
                target,
                source,
                run,
                60 * job.minutes * _WRITING_SHARE[device.type == "cpu"],
                job.tokens,
                display,
            )
        began, (first, *shards) = time.monotonic(), run.shards()
        held_out, corpus = Corpus([first], device), Corpus(shards, device)
        if not corpus.rows:
            raise InputError("the texts are too short to train on; give longer ones")
        vocabulary = start[VOCABULARY] if start else choose_vocabulary(corpus.token_counts(target.vocab_size))
        config = new_config(target.config, len(vocabulary))
        if start is None:
            sample = Sample.of(corpus, target.tables)
            start = fitted_start(config, sample, random_start(config, sample, target.tables, vocabulary))
            run.store("start", start)
            del sample
        display.say(
            f"Training on {corpus.rows:,} tokens, with a vocabulary of {len(vocabulary):,}, on {device.type}"
        )
        student = Student(config, start, target.tables, device)
        spent = float(read_array(shards[-1], "seconds")[0]) + time.monotonic() - began
        curve = _fit(student, corpus, held_out, run, job, spent, display)

        record = {"format_version": FORMAT_VERSION, **settings, "tokens": corpus.rows, "device": device.type}
        record |= {"cpu": engine.setup.cpu, "threads": engine.setup.threads, "curve": curve}
        tensors = {
            name: tensor.cpu().numpy().astype(bfloat16)
            for name, tensor in student.tensors(_RECIPE.teacher_temperature).items()
        }
        tensors[EMBEDDING] = target.tables.embedding.mapped()
        files = {"README.md": model_card(record, config).encode(), "training.json": json_bytes(record)}
        for name, data in (
            files | speculators_files(config, tensors, vocabulary.numpy(), checkpoint)
        ).items():
            save(job.out / name, data)
        run.remove()
    return record


def load_target(
    checkpoint: Checkpoint, weights: str, threads: int | None, display: Display
) -> tuple[Engine, NativeTarget]:
    """An engine whose cache keeps the states that a head reads, and the last one, which it learns."""
    config, processor = read_llama_config(checkpoint.config, checkpoint.name), open_processor(threads)
    captures = (*captures_for(config), config.layers)
    target, _ = load_models(processor, checkpoint, None, (weights, weights), None, display.say, captures)
    return Engine(checkpoint, target, None, Setup.native(checkpoint.name, None, weights, processor)), target


def write_corpus(
    target: NativeTarget, source: Source, run: RunFolder, seconds: float, tokens: int, display: Display
) -> None:
    shards = run.shards()
    rows = sum(int(read_array(path, "bounds")[-1]) for path in shards)
    began = time.monotonic() - (read_array(shards[-1], "seconds")[0] if shards else 0)
    while (share := max((time.monotonic() - began) / seconds, rows / tokens)) < 1 or len(shards) < 2:
        display.advance(f"Writing texts: {rows:,} tokens", min(share, 1))
        if not (texts := source.batch(len(shards))):
            break
        shards.append(
            run.add_shard(make_shard(target, target.config.hidden_size, texts, time.monotonic() - began))
        )
        rows += int(read_array(shards[-1], "bounds")[-1])


def _source(engine: Engine, records: Sequence[PromptRecord], seed: int) -> Source:
    return DataFile(engine, records, seed) if records else OwnQuestions(engine, seed)


def _state_disk(job: Job, target: LlamaConfig, run: RunFolder, display: Display) -> None:
    # The start, and two checkpoints with Adam's moments while one replaces the other.
    head = 4 * target.hidden_size * (135 * target.hidden_size + target.vocab_size)
    needed = job.tokens * bytes_per_row(target.hidden_size, 3) + head
    held = sum(path.stat().st_size for path in run.shards())
    free = shutil.disk_usage(
        next(path for path in (job.out, *job.out.resolve().parents) if path.exists())
    ).free
    display.say(f"Training needs up to {needed / 1e9:.1f} GB of disk in {job.out} until it ends")
    if needed - held > free:
        raise InputError(f"only {free / 1e9:.1f} GB of disk is free; make room, or lower --tokens")


def _fit(
    student: Student,
    corpus: Corpus,
    held_out: Corpus,
    run: RunFolder,
    job: Job,
    spent: float,
    display: Display,
) -> list[dict[str, Any]]:
    """Returns the learning curve. `spent` is the seconds that the run took before its first step."""
    optimizer = Optimizer(student, corpus, _RECIPE, job.seed)
    state: dict[str, Any] = {"before": spent, "seconds": 0.0, "curve": []}
    if saved := run.load("checkpoint"):
        optimizer.restore(saved.pop("optimizer"))
        state = saved
    budget = max(60 * job.minutes - state["before"], 6 * job.minutes)  # a slow model may overrun its share
    stored = reported = time.monotonic()
    began, curve = stored - state["seconds"], state["curve"]
    while True:
        state["seconds"] = time.monotonic() - began
        progress = max(state["seconds"] / budget, optimizer.counts["rows"] / (job.epochs * corpus.rows))
        due = progress * _REPORTS >= len(curve) and time.monotonic() - reported > _LEAST_REPORT_SECONDS
        reports = progress >= 1 or due or not curve
        if reports:
            minutes, acceptance = (
                (state["before"] + state["seconds"]) / 60,
                student.acceptance(held_out.batches(512)),
            )
            curve.append(
                {"minutes": minutes, "rows": optimizer.counts["rows"], "acceptance_by_depth": acceptance}
            )
        if reports or time.monotonic() - stored > _CHECKPOINT_SECONDS:
            run.store("checkpoint", state | {"optimizer": optimizer.state()})
            stored = time.monotonic()
        if reports:
            reported = stored
            shares = " ".join(f"{share:.1%}" for share in acceptance)
            display.say(f"{minutes:.1f} minutes: held-out acceptance by depth {shares}")
        if progress >= 1:
            return list(curve)
        display.advance(f"Training: loss {optimizer.step(progress):.2f}", progress)
