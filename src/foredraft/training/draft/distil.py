"""Distils a small model toward a target within a time limit, and keeps it if it then guesses better."""

import random
import shutil
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from foredraft import system
from foredraft.backends.hardware import cpu_name, memory_limit, thread_count
from foredraft.backends.torch.ops import best_device
from foredraft.backends.torch.pretrained import Pretrained
from foredraft.cache.cache_dir import open_cache_dir
from foredraft.checkpoints.checkpoint import Checkpoint, Description
from foredraft.engine import Engine
from foredraft.errors import InputError, file_errors
from foredraft.files.writing import json_bytes, replace, save
from foredraft.jobs.prompt_file import PromptRecord
from foredraft.loading import distilled
from foredraft.loading.draft_kinds import DraftModelLoader
from foredraft.loading.options import LoadOptions
from foredraft.loading.resolve import Resolver
from foredraft.training.card import distilled_card
from foredraft.training.draft.given import Exchange, read_data, read_history
from foredraft.training.draft.labels import Labeller
from foredraft.training.draft.student import DraftLesson, DraftStudent
from foredraft.training.draft.texts import BYTES_A_TOKEN, LabelledText, read_shard
from foredraft.training.draft.writing import Writer, prompt_batches
from foredraft.training.fitting import fit
from foredraft.training.job import Display, Job
from foredraft.training.run_folder import RunFolder
from foredraft.training.shards import read_array

_HELD_OUT_EVERY = 8  # texts, until enough are held out
_LEAST_HELD_OUT, _HELD_OUT_SHARE = 12, 0.04  # enough is so many texts, or this share of a large corpus
_MEMORY_A_WEIGHT = 10  # bytes, while it is loaded as float32 and then trained
_DISK_A_WEIGHT = 3  # bytes: two for the result, and the checkpoints of its updates


def distil(job: Job, display: Display) -> dict[str, Any]:
    """Returns the record that it saves as training.json. Its "kept" says whether anything was saved."""
    target = Checkpoint(Description(job.model))
    prompts, answers = read_data(job.data) if job.data else ([], [])
    settings = job.settings([*(record.messages for record in prompts), *answers])
    answers += _history(job, target) if job.history else []
    given = bool(job.data or job.history)
    if given and len(prompts) + len(answers) < 2:
        raise InputError("training needs two or more prompts or answers, so that one is held out")
    name, start = _start(job, target.description, given, display)
    private = given or distilled.is_private(start.source.folder)
    usual = distilled.folders_for(target.description)
    out = job.out or (usual.private if private else usual.shared)
    settings |= {"history": job.history, "private": private, "start": distilled.weights_digest(start)}
    improves = out.resolve() == start.source.folder.resolve() and distilled.is_distilled(out)
    run, model = RunFolder(out, settings, job.overwrite, improves), _trainable(start)
    run.require_disk(job.tokens * BYTES_A_TOKEN + model.parameters * _DISK_A_WEIGHT, display)
    device, threads = best_device(), thread_count(job.threads)
    torch.set_num_threads(threads)
    torch.manual_seed(job.seed)
    student, tokenizer = DraftStudent(model, device), Checkpoint(start).tokenizer

    with run:
        run.say_if_resumed(display)
        if not run.load("written"):
            # The start is part of the seed, so that a drafter that is trained again gets new texts.
            seed = f"{job.seed} {settings['start']}"
            _write(job, run, prompts if given else None, answers, seed, student.seconds_a_token(), display)
        began, shards = time.monotonic(), run.shards()
        label = Labeller(tokenizer, target.tokenizer, student.vocab_size, student.context_length)
        texts = [text for path in shards for text in map(label, read_shard(path)) if len(text.choices)]
        held_out = texts[::_HELD_OUT_EVERY][: max(_LEAST_HELD_OUT, int(_HELD_OUT_SHARE * len(texts)))]
        del texts[: _HELD_OUT_EVERY * len(held_out) : _HELD_OUT_EVERY]
        if not texts:
            run.remove()
            raise InputError("the replies are too few or too short to train on; give more, or longer ones")
        run.store("written", {"shards": len(shards)})
        tokens = sum(len(text.choices) for text in texts)
        display.say(f"Training {name} on {tokens:,} tokens, on {device.type}")
        spent = float(read_array(shards[-1], "seconds")[0]) + time.monotonic() - began
        curve = fit(DraftLesson(student, texts, held_out), run, job, spent, display)

        before, after = (1 + sum(point["acceptance_by_depth"]) for point in (curve[0], curve[-1]))
        record = {"format_version": distilled.FORMAT_VERSION, **settings, "draft": name}
        record |= {"corpus_tokens": tokens, "curve": curve, "kept": after > before}
        record |= {"device": device.type, "cpu": cpu_name(), "threads": threads}
        change = f"On held-out text, a round of three drafts went from {before:.2f} tokens to {after:.2f}"
        if record["kept"]:
            files = {distilled.RECORD_FILE: json_bytes(record), "README.md": distilled_card(record).encode()}
            _publish(student, files | tokenizer.files(), run.path / "result", out, private)
            display.say(f"{change}. The drafter is in {out}")
        else:
            display.say(f"{change}, so nothing was saved, and {name} stays as it is")
        run.remove()
    return record


def _history(job: Job, target: Checkpoint) -> list[Exchange]:
    if not (folder := open_cache_dir(job.cache_dir)):
        raise InputError("--history needs its folder; give --cache-dir, or set FOREDRAFT_CACHE_DIR")
    if not (exchanges := list(read_history(folder, target.tokenizer))):
        raise InputError(f"{folder} has no history of {target.name}; chat with --cache-dir keeps one")
    return exchanges


def _weights(job: Job) -> str | None:
    """The target's format. q8 stands for the back end's default, which a quantized model is not warned of."""
    return None if job.weights == "q8" else job.weights


def _start(job: Job, target: Description, private: bool, display: Display) -> tuple[str, Description]:
    """The small model to distil, with its name: the one that was named, or else that which `auto` takes."""
    options = LoadOptions(
        weights=_weights(job), threads=job.threads, progress=display.say, private_drafters=private
    )
    with closing(Resolver(target, job.draft, options)) as resolver:
        resolver.plan()
    remedy = "to train a small model all the same, name one with --draft"
    if not resolver.drafter:
        raise InputError(
            f"there is no drafter to distil for {target.name}; {remedy}. {resolver.explanation()}"
        )
    if not isinstance(resolver.drafter, DraftModelLoader):
        raise InputError(f"{resolver.drafter.name} is a head, made for {target.name} already; {remedy}")
    return resolver.drafter.name, resolver.drafter.description


def _trainable(start: Description) -> Pretrained:
    model = Pretrained(start)
    if (needed := model.parameters * _MEMORY_A_WEIGHT) > memory_limit():
        raise InputError(
            f"training {start.name} needs {needed / 1e9:.1f} GB of memory, which is more than there is; "
            "name a smaller model with --draft"
        )
    return model


def _write(
    job: Job,
    run: RunFolder,
    prompts: Sequence[PromptRecord] | None,
    answers: Sequence[Exchange],
    seed: str,
    seconds_to_learn: float,
    display: Display,
) -> None:
    """Stores the given answers as the first shard, and then the target's to the prompts, or to its own."""
    with Engine.load(job.model, weights=_weights(job), threads=job.threads, progress=display.say) as engine:
        for record in prompts or ():
            record.encode(engine)  # so that a bad one is reported before any time is spent
        writer = Writer(run, job, seconds_to_learn, display)
        if answers and not run.shards():
            texts, tokens = list[LabelledText](), 0
            for exchange in random.Random(job.seed).sample(answers, len(answers)):
                if len(texts) < 2 or tokens < job.tokens:
                    texts.append(exchange.encode(engine))
                    tokens += len(texts[-1].choices)
            writer.add(texts)
        writer.write(engine, prompt_batches(engine, prompts, seed), len(run.shards()) - bool(answers), seed)


def _publish(student: DraftStudent, files: dict[str, bytes], staging: Path, out: Path, private: bool) -> None:
    """Writes the model's folder inside the run's, so that a full disk harms no drafter, and then moves it."""
    with file_errors("write", out):
        shutil.rmtree(staging, ignore_errors=True)
        student.save(staging)
        for name, data in files.items():
            save(staging / name, data)
        # The record marks the folder as a drafter's, and the weights make it one that `auto` takes.
        for path in sorted(
            staging.iterdir(), key=lambda x: (x.name not in files, x.suffix == ".safetensors")
        ):
            if private:
                system.restrict_to_owner(path)
            replace(path, out / path.name)
