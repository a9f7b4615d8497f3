"""The prefix index beside a simple model of it: a list of every text that it has been given."""

import random
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from support import PLAIN, make_checkpoint
from support.families import make_variant

from foredraft import Engine, Sampling, Speculation
from foredraft.cache.cache_dir import CacheDir
from foredraft.cache.paged import Paged, slots_of
from foredraft.cache.pages import PAGE_SLOTS, page_count
from foredraft.cache.recurrent import RecurrentStates
from foredraft.decoding.protocols import Rows


def digests(salt, tokens):
    """Each stands for a row of keys and values, which depends on all the tokens up to it."""
    running = zlib.crc32(b"%d" % salt)
    return [running := zlib.crc32(bytes([token]), running) % 2**24 for token in tokens]


class Memory:
    def __init__(self, pages, window):
        self.pages, self.window = pages, window
        self.full, self.windowed = np.zeros((2, pages, PAGE_SLOTS), np.int64)

    def copy_page(self, source, destination):
        self.full[destination], self.windowed[destination] = self.full[source], self.windowed[source]

    def drop_windowed(self, page):
        self.windowed[page] = -1

    def page_bytes(self, page):
        return [self.full[page].view(np.uint8), self.windowed[page].view(np.uint8)]


class Model(Paged):
    """Its state is the digest of its text. Every pass checks all that a real model would read."""

    def __init__(self, pages, window=0, max_states=0):
        self.memory = Memory(pages, window)
        super().__init__(self.memory)
        if max_states:
            self.index.max_states = self.index.max_snapshots = max_states
            self.recurrent = RecurrentStates(*[lambda: np.zeros(1, np.float32)] * 2)

    def write(self, sequence, salt, tokens, certain=True):
        known, right = sequence.length, digests(salt, sequence.tokens + tokens)
        rows = Rows(sequence, tokens, range(-1, len(tokens) - 1), (), certain=certain)
        sequence.pending, sequence.parents = list(tokens), list(rows.parents)
        slots, window = slots_of(sequence), max(known - self.memory.window, 0) if self.memory.window else 0
        self.memory.full.flat[slots[known:]] = self.memory.windowed.flat[slots[known:]] = right[known:]
        assert self.memory.full.flat[slots].tolist() == right
        assert self.memory.windowed.flat[slots[window:]].tolist() == right[window:]
        if self.recurrent:
            (plan,) = self.recurrent.plan([rows], self.index.make_room_for_states)
            states = {**dict(enumerate(plan.states)), -1: np.zeros(1)}
            for row, record, source, destination in plan.steps:
                assert row < 0 or states[source][0] == [0, *right][known + row]
                states[destination][0] = record[0] if row < 0 else right[known + row]
                if row >= 0 and record is not None:
                    record[0] = right[known + row]
        self.keep(sequence, range(len(tokens)))

    def run(self, tokens, salt=0):
        """How many of the tokens were cached."""
        sequence = self.open(tokens, salt)
        assert self.reserve(sequence, len(tokens))
        if sequence.length < len(tokens):
            self.write(sequence, salt, tokens[sequence.length :])
        self.release(sequence)
        return sequence.start


def shared(a, b):
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def next_text(generator, texts, most):
    """It often starts like an earlier one, and may part from it anywhere."""
    start = generator.choice([[], *texts[-6:]])
    start = start[: generator.choice([len(start), generator.randint(0, len(start)), 2 * PAGE_SLOTS])]
    return (start + generator.choices(range(3, 6), k=generator.choice([1, 5, 32, 70])))[:most]


@pytest.mark.parametrize("disk", [False, True], ids=["memory", "disk"])
@pytest.mark.parametrize("max_states", [0, 6], ids=["attention", "recurrent"])
@pytest.mark.parametrize("window", [0, 40], ids=["full", "windowed"])
@pytest.mark.parametrize("pages", [14, 400], ids=["evicting", "roomy"])
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 30))]
)
def test_any_order_of_requests_reads_its_own_rows_and_leaks_no_page(
    seed, pages, window, max_states, disk, tmp_path, monkeypatch
):
    monkeypatch.setattr("foredraft.cache.windows.REWIND", 16)
    generator, model, store = (
        random.Random(seed),
        Model(pages, window, max_states),
        CacheDir(tmp_path, 30_000),
    )
    if disk:
        model.index.persist(store, b"model", model.recurrent)
    live, texts, written, reused = {}, [], [], 0

    def reserve(sequence, slots):
        missing, before = page_count(slots) - len(sequence.pages), model.index.page_counts()
        fits = model.reserve(sequence, slots)
        assert fits == (missing <= before["free"] + before["cached"])
        evicted = before["cached"] - model.index.page_counts()["cached"]
        assert evicted == max(missing - before["free"], 0) * fits
        return fits

    for _ in range(500):
        action = generator.choices(["open", "write", "release", "drop", "clear"], [6, 14, 7, 0.3, 0.2])[0]
        sequence = generator.choice([*live] or [None])
        if action == "open":
            salt, text = generator.choice([0, 0, 0, 1, -1]), next_text(generator, texts, 300)
            entries, match = list(model.index.entries), model.index.match(text, salt)
            assert list(model.index.entries) == entries
            if not model.index.has_room(match, len(text)):
                continue
            live[sequence := model.open(text, salt)] = salt, text
            while not model.restore(sequence, deadline=0):  # a page at a time
                if generator.random() < 0.1:  # it is evicted half way, and comes back
                    model.release(sequence)
                    del live[sequence]
                    match = model.index.match(text, salt)
                    live[sequence := model.open(text, salt)] = salt, text
            assert reserve(sequence, len(text)) and sequence.tokens == text[: sequence.length]
            ideal = max((shared(text, old) for own, old in written if own == salt), default=0)
            assert match.length <= sequence.length <= ideal
            texts, reused = [*texts, text], reused + sequence.length
        elif sequence and action == "write":
            salt, text = live[sequence]
            prompt = text[sequence.length :][: generator.choice([9, 128])]
            tokens = prompt or generator.choices(range(3, 6), k=generator.choice([1, 20]))
            if reserve(sequence, sequence.length + len(tokens)):
                model.write(sequence, salt, tokens, certain=bool(prompt))
                written.append((salt, list(sequence.tokens)))
                texts.append(list(sequence.tokens))
        elif sequence and action in ("release", "drop"):
            salt, _ = live.pop(sequence)
            if action == "release" or salt < 0:  # a caller may also just forget it
                model.release(sequence)
                found = model.index.match(sequence.tokens, salt)
                assert salt < 0 or found.fork == sequence.length
                assert salt < 0 or found.length == sequence.length or model.index.max_states <= len(live) + 1
            if salt < 0 and all(own != salt for own, _ in live.values()):
                assert not model.index.match(sequence.tokens, salt).fork
                written = [(own, old) for own, old in written if own != salt]
        elif action == "clear":
            model.clear_cache()
            store.close()
        sequence = None
        held = {page for one in live for page in one.pages}
        assert model.index.page_counts()["in_use"] == len(held)
        assert len(model.index.snapshots) + len(live) <= model.index.max_states
    for sequence in live:
        model.release(sequence)
    store.close()
    assert reused > 100 and sum(path.stat().st_size for path in tmp_path.glob("*/*")) <= store.limit
    model.clear_cache()
    assert model.index.page_counts()["free"] == pages and not (window and model.index.windows.resident_pages)


@pytest.mark.parametrize("seed", [1, 5], ids=["its window", "its state"])
def test_pages_on_disk_that_lead_to_no_state_do_not_cost_the_prefix_in_memory(seed, tmp_path, monkeypatch):
    """These orders reach that case only if every write has finished at once."""
    at_once = SimpleNamespace(submit=lambda write, *arguments: write(*arguments), shutdown=lambda: None)
    monkeypatch.setattr("foredraft.cache.cache_dir.ThreadPoolExecutor", lambda *_: at_once)
    test_any_order_of_requests_reads_its_own_rows_and_leaks_no_page(
        seed, 400, 40, 6, True, tmp_path, monkeypatch
    )


@pytest.mark.parametrize("seed", range(5))
def test_it_finds_all_that_a_list_of_pages_by_last_use_would(seed):
    generator, model, texts = random.Random(seed), Model(20), []
    pages = []  # each as its salt and all the tokens up to its end; the least recently used come first
    for _ in range(150):
        salt, text = generator.randrange(2), next_text(generator, texts, 300)
        expected = max((shared(text, old) for own, old in pages if own == salt), default=0)
        assert model.run(text, salt) >= expected
        own = [(salt, text[: end * PAGE_SLOTS]) for end in range(page_count(len(text)), 0, -1)]
        # The index needs one page more, to copy a page that matches in part.
        pages, texts = ([page for page in pages if page not in own] + own)[-18:], [*texts, text]


@pytest.mark.parametrize("max_states", [0, 3], ids=["attention", "recurrent"])
def test_many_tiny_requests_spare_a_long_prefix(max_states):
    model, long = Model(264, max_states=max_states), [7] * 1000
    model.run(long)
    for number in range(100):
        model.run([8 + number, 9])
    assert model.run([*long, 1]) == 1000


def test_a_prompt_evicts_only_what_it_needs_from_the_end_of_a_prefix():
    model, long = Model(8192 // PAGE_SLOTS), [7] * 6200
    model.run(long)
    model.run([8] * 2400)
    assert model.run(long) == 8192 - 2400


def test_a_private_request_leaves_its_pages_free():
    model, long = Model(20), [7] * 15 * PAGE_SLOTS
    model.run(long)
    for number in range(10):
        assert model.run([number] * 5 * PAGE_SLOTS, salt=-1) == 0
    assert model.index.page_counts() == {"in_use": 0, "cached": 15, "free": 5} and model.run(long) == len(
        long
    )


@pytest.mark.parametrize("kind", ["full", "windowed", "recurrent"])
def test_every_reply_equals_a_cold_runs(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("foredraft.cache.windows.REWIND", 16)
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24, "head_dim": 32}
    if kind == "recurrent":
        make_variant(model := tmp_path / "model", "qwen3.5")
    else:
        make_checkpoint(
            model := tmp_path / "model",
            *["gemma3_text"] * (kind != "full"),
            **layers if kind != "full" else {},
        )
    cold, generator, texts, reused = Engine.load(model, threads=1), random.Random(0), [], 0
    for _ in range(2):  # the second finds only the disk
        engine = Engine.load(model, model, threads=1, cache_tokens=320, cache_dir=tmp_path)
        for _ in range(8):
            requests, drafted = [], Speculation("fixed", depth=3, max_rows=8)
            for _ in range(generator.randint(1, 5)):
                sampling = Sampling(
                    seed=len(texts), max_tokens=generator.choice([2, 30]), logprobs=1, ignore_eos=True
                )
                texts.append(next_text(generator, texts, 280))
                requests.append(engine.request(texts[-1], sampling, drafted))
                requests[-1].cache_salt = generator.choice([0, 0, 0, 1, -1])
            for request, reply in [(one, chunk.reply) for one, chunk in engine.run(requests) if chunk.reply]:
                cold.clear_cache()
                expected = cold.generate(request.tokens[: reply.stats.prompt_tokens], request.sampling, PLAIN)
                assert (reply.token_ids, reply.logprobs) == (expected.token_ids, expected.logprobs)
                texts, reused = [*texts, request.tokens], reused + reply.stats.cached_tokens
            assert not engine.target.index.page_counts()["in_use"]
        engine.target.index.disk.store.close()
    assert reused > 500
