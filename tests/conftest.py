import os
import shutil
import time

import pytest
from hypothesis import settings
from support import make_checkpoint
from support.without_torch import lacking_module

from foredraft import Engine
from foredraft.backends.native import _kernels
from foredraft.decoding.draft_sampler import DraftSampler
from foredraft.decoding.request import Request
from foredraft.system import has_nvidia_driver

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# With bf16 weights, avx512 may round the activations to bf16 too, which would blur the comparisons with
# float32 references. Tests that take the `isa` fixture still run on it.
if _kernels.supported_isas()[0] == "avx512":
    os.environ.setdefault("FOREDRAFT_ISA", "avx512bw")
if not has_nvidia_driver():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # which Triton reads when it is imported


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed and (module := lacking_module(ImportError(report.longreprtext))):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"needs {module}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo and (module := lacking_module(call.excinfo.value)):
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, f"needs {module}")
    return report


@pytest.fixture(scope="session", autouse=True)
def no_distilled_drafters(tmp_path_factory):
    """Hides any that the developer has trained, which `auto` would take."""
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    make_checkpoint(folder)
    return folder


@pytest.fixture
def tiny_copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


@pytest.fixture
def engine(tiny):
    """A tiny model, drafted by a four-bit copy of itself: often right, and often wrong."""
    return Engine.load(tiny, tiny, draft_weights="q4", threads=1)


@pytest.fixture(params=_kernels.supported_isas())
def isa(request, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_ISA", request.param)
    return request.param


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """A tiny model with enough layers for a head's default captures: its folder, and transformers' copy."""
    folder = tmp_path_factory.mktemp("deep")
    return folder, make_checkpoint(folder, num_hidden_layers=8)


@pytest.fixture
def guesses(monkeypatch):
    """For every node that a head scores: the text up to the root, the drafts, and the best ids and logits."""
    seen, texts, guess, start = [], {}, DraftSampler.guess, Request.__init__

    def started(request, *arguments, **options):
        start(request, *arguments, **options)
        texts[request.draft_sampler] = request.tokens

    def guessed(sampler, node, best, logits):
        seen.append((list(texts[sampler]), node.path(), best, logits))
        return guess(sampler, node, best, logits)

    monkeypatch.setattr(Request, "__init__", started)
    monkeypatch.setattr(DraftSampler, "guess", guessed)
    return seen


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only when a toy pass says so."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return now
