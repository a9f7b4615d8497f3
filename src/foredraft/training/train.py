"""Trains a head within a time limit: writes a corpus, fits the head to it, and saves it."""

import time
from typing import Any

import torch

from foredraft.backends.runners.target import TargetRunner
from foredraft.backends.torch.ops import best_device
from foredraft.checkpoints.checkpoint import Checkpoint, Description
from foredraft.errors import InputError
from foredraft.files.writing import json_bytes, save
from foredraft.jobs.prompt_file import read_prompts
from foredraft.loading.distilled import RECORD_FILE
from foredraft.models.family import ModelConfig
from foredraft.models.registry import read_config
from foredraft.training.card import model_card
from foredraft.training.conversations import DataFile, OwnQuestions
from foredraft.training.eagle3_design import Eagle3Design
from foredraft.training.fitting import fit
from foredraft.training.job import Display, Job
from foredraft.training.mtp_design import MtpDesign
from foredraft.training.run_folder import FORMAT_VERSION, RunFolder
from foredraft.training.shards import TrainingSet, bytes_per_row, read_array
from foredraft.training.start import VOCABULARY, Sample, choose_vocabulary
from foredraft.training.student import Design, HeadLesson, Recipe, Student
from foredraft.training.writing import load_target, write_corpus

_WRITING_SHARE = {True: 0.45, False: 0.85}  # of the time, by whether the head too is on the CPU


def train(job: Job, display: Display) -> dict[str, Any]:
    """Returns the record that it saves as training.json."""
    assert job.out, "a head has no usual folder"
    records = read_prompts(job.data) if job.data else []
    if len(records) == 1:
        raise InputError(f"{job.data} holds one prompt; training needs two or more, so that one is held out")
    settings = job.settings([record.messages for record in records])
    run = RunFolder(job.out, settings, job.overwrite)
    checkpoint = Checkpoint(Description(job.model))
    if not checkpoint.description.family:
        raise InputError(
            f"training needs a model that the native back end runs, and {checkpoint.name} is not one"
        )
    config = read_config(checkpoint.config, checkpoint.name)
    design: Design = MtpDesign(config, job.heads) if job.kind == "mtp" else Eagle3Design.of(config)
    run.require_disk(_disk_needed(job, config, len(design.captures)), display)
    engine, target = load_target(checkpoint, design.captures, job.weights, job.threads, display)
    source = DataFile(engine, records, job.seed, display) if records else OwnQuestions(engine, job.seed)

    with run:
        device, recipe = best_device(), Recipe()
        torch.set_num_threads(engine.setup.threads)
        torch.manual_seed(job.seed)
        run.say_if_resumed(display)
        if (start := run.load("start")) is None:
            seconds = 60 * job.minutes * _WRITING_SHARE[device.type == "cpu"]
            write_corpus(target, source, run, seconds, job.tokens, display)
        began, (first, *shards) = time.monotonic(), run.shards()
        held_out, corpus = TrainingSet([first], device), TrainingSet(shards, device)
        if start is None:
            run.store("start", start := _new_start(design, target, corpus))
        vocabulary = start[VOCABULARY]
        display.say(f"Training on {corpus.rows:,} tokens to draft from {len(vocabulary):,}, on {device.type}")
        student = Student(design, start, target.tables, device)
        spent = float(read_array(shards[-1], "seconds")[0]) + time.monotonic() - began
        curve = fit(HeadLesson(student, corpus, held_out, recipe), run, job, spent, display)

        record = {"format_version": FORMAT_VERSION, **settings, "corpus_tokens": corpus.rows, "curve": curve}
        record |= {"device": device.type, "cpu": engine.setup.cpu, "threads": engine.setup.threads}
        card = model_card(record, design, len(vocabulary))
        files = {"README.md": card.encode(), RECORD_FILE: json_bytes(record)}
        files |= design.files(student, recipe.teacher_temperature, checkpoint)
        for name, data in files.items():
            save(job.out / name, data)
        run.remove()
    return record


def _new_start(design: Design, target: TargetRunner, corpus: TrainingSet) -> dict[str, torch.Tensor]:
    if corpus.rows < 2:
        raise InputError("the texts are too short to train on; give longer ones")
    vocabulary = choose_vocabulary(corpus.token_counts(target.vocab_size))
    return design.start(Sample.of(corpus, target.tables), target.tables, vocabulary)


def _disk_needed(job: Job, target: ModelConfig, captures: int) -> int:
    # The initial weights, and two checkpoints with Adam's moments while one replaces the other.
    head = 4 * target.hidden_size * (135 * job.heads * target.hidden_size + target.vocab_size)
    return job.tokens * bytes_per_row(target.hidden_size, captures) + head
