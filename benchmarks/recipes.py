"""What other starts and losses give: a head for 135M, on one small corpus, for the same number of rows."""

import tempfile
from dataclasses import replace
from math import inf
from pathlib import Path

import torch

from benchmarks.common import SMALL, Options, Result
from foredraft.checkpoints.checkpoint import Checkpoint, Description
from foredraft.models.llama import read_llama_config
from foredraft.training.conversations import OwnQuestions
from foredraft.training.eagle3_design import Eagle3Design, fitted_start, random_start
from foredraft.training.job import Silent
from foredraft.training.optimizer import Optimizer
from foredraft.training.run_folder import RunFolder
from foredraft.training.shards import TrainingSet
from foredraft.training.start import Sample, choose_vocabulary
from foredraft.training.student import HeadLesson, Recipe, Student
from foredraft.training.writing import load_target, write_corpus

ROWS = 30_000
_HELD_OUT_SHARDS = 2


def measure(options: Options) -> Result:
    checkpoint = Checkpoint(Description(SMALL))
    design = Eagle3Design.of(read_llama_config(checkpoint.config, SMALL))
    engine, target = load_target(checkpoint, design.captures, "q8", options.threads, Silent())
    cpu, tables, ours = torch.device("cpu"), target.tables, Recipe()
    with tempfile.TemporaryDirectory() as folder, RunFolder(Path(folder), {}, False) as run:
        write_corpus(target, OwnQuestions(engine, 1), run, inf, ROWS + 6500 * _HELD_OUT_SHARDS, Silent())
        held_out, corpus = (
            TrainingSet(run.shards()[:_HELD_OUT_SHARDS], cpu),
            TrainingSet(run.shards()[_HELD_OUT_SHARDS:], cpu),
        )
        vocabulary = choose_vocabulary(corpus.token_counts(target.vocab_size))
        config, sample = design.config, Sample.of(corpus, tables)
        torch.manual_seed(0)
        plain = random_start(config, sample, tables, vocabulary)
        blank = plain | {"lm_head.weight": torch.randn_like(plain["lm_head.weight"]) * 0.02}
        fitted = fitted_start(config, sample, plain)
        trials = {
            "random start": (blank, replace(ours, frozen=())),
            "the target's output layer": (plain, ours),
            "and least squares": (fitted_start(config, sample, plain, copying=False), ours),
            "and copying heads (ours)": (fitted, ours),
            "ours, with the target's plain softmax": (fitted, replace(ours, teacher_temperature=1.0)),
            "ours, with the target's argmax": (fitted, replace(ours, teacher_temperature=0.01)),
            "ours, with one draft step": (fitted, replace(ours, step_shares=(1.0,))),
        }
        result = {}
        for name, (start, recipe) in trials.items():
            lesson = HeadLesson(Student(design, start, tables, cpu), corpus, held_out, recipe)
            optimizer = Optimizer(lesson, 0)
            while optimizer.counts["rows"] < ROWS:
                optimizer.step(optimizer.counts["rows"] / ROWS)
            result[name] = lesson.acceptance()
    return {"acceptance_by_depth": result}
