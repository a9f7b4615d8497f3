"""The bound on the time that drafters may lose, with toy models and a made-up clock."""

import pytest
from support import PLAIN
from support.toy import ToyEngine, counting, timed_target

from foredraft import Drafter, Guess, Sampling, Speculation
from foredraft.decoding.planning import allowance
from foredraft.decoding.planning.busy_spell import BusySpell
from foredraft.decoding.planning.costs import PassCosts
from foredraft.drafters.draft_model import ModelDrafter

PASS = 0.05  # seconds


def pass_seconds(rows):
    return PASS * max(1, 0.4 + rows / 6)


def wrong(tokens):
    return counting([tokens[-1] + 7])


class SlowLookup(Drafter):
    """Takes a twentieth of a pass for each request, and never finds anything."""

    name = "slow"

    def __init__(self, clock):
        self.clock = clock

    def propose(self, frontier):
        self.clock[0] += len(frontier) * PASS / 20
        return [None for _, nodes in frontier for _ in nodes]


class Counter(Drafter):
    """A lookup that is always right."""

    name = "counter"

    def propose(self, frontier):
        return [Guess([(node.token + 1) % 50], [0.9]) for _, nodes in frontier for node in nodes]


class SlowCounter(Counter):
    """Takes a hundredth of a pass for each node, and helps only the requests that begin with a 1."""

    def __init__(self, clock):
        self.clock = clock

    def propose(self, frontier):
        helped = [tree.request.tokens[0] == 1 for tree, nodes in frontier for _ in nodes]
        self.clock[0] += len(helped) * PASS / 100
        return [
            guess if helps else None for guess, helps in zip(super().propose(frontier), helped, strict=True)
        ]


def draft_model(clock, logits, share=0.3):
    model = timed_target(clock, lambda rows: share * pass_seconds(rows))
    model.logits_after = logits
    return ModelDrafter(model, PassCosts.measure(model))


def engine_with(clock, *drafters):
    target = timed_target(clock, pass_seconds)
    return ToyEngine(target, drafters, PassCosts.measure(target), max_batch=16)


def speedup(clock, engine, sampling, prompt=(0,) * 30, batch=1, repeats=1):
    def seconds(speculation):
        start = clock[0]
        for _ in range(repeats):
            requests = [engine.add(list(prompt), sampling, speculation) for _ in range(batch)]
            while not all(request.over for request in requests):
                engine.core.step()
                for request in requests:
                    request.outbox.clear()
            assert not any(request.error for request in requests)
        return clock[0] - start

    return seconds(PLAIN) / seconds(Speculation())


LOSING = {
    "a model that is always wrong": lambda clock: speedup(
        clock, engine_with(clock, draft_model(clock, wrong)), Sampling(0, max_tokens=64), repeats=40
    ),
    "a good model, on replies too short to repay its reading": lambda clock: speedup(
        clock,
        engine_with(clock, draft_model(clock, counting, share=0.1)),
        Sampling(0, stop_token_ids=[4]),
        prompt=[0] * 300,
        repeats=50,
    ),
    "a slow lookup in a batch of sixteen": lambda clock: speedup(
        clock, engine_with(clock, SlowLookup(clock)), Sampling(0, max_tokens=200), batch=16
    ),
}


@pytest.mark.parametrize("case", LOSING)
def test_a_drafter_that_does_not_pay_loses_little_time(clock, monkeypatch, case):
    assert LOSING[case](clock) > 0.97
    monkeypatch.setattr(allowance, "SHARE", 100)
    assert LOSING[case](clock) < 0.95


@pytest.mark.parametrize(("helped", "places", "least"), [(8, 16, 0.97), (16, 16, 1.3), (8, 8, 1.2)])
def test_a_batch_gains_only_if_its_slowest_request_does_or_others_wait(clock, helped, places, least):
    def seconds(speculation):
        table = {rows: PASS * (1 + rows / 10) for rows in range(1, 513)}
        costs = PassCosts(table[1], 0, 0, table)
        engine = ToyEngine(timed_target(clock, table.get), [SlowCounter(clock)], costs, max_batch=places)
        start, sampling = clock[0], Sampling(0, max_tokens=100)
        count = 16 if places == 16 else 48
        requests = [engine.add([int(at % 16 < helped), at], sampling, speculation) for at in range(count)]
        while not all(request.over for request in requests):
            engine.core.step()
            for request in requests:
                request.outbox.clear()
        return clock[0] - start

    assert seconds(PLAIN) / seconds(Speculation()) > least


def test_a_good_model_may_read_a_prompt_that_takes_longer_than_its_allowance(clock, monkeypatch):
    def gain():
        engine = engine_with(clock, draft_model(clock, counting, share=0.1))
        return speedup(clock, engine, Sampling(0, max_tokens=200), prompt=[0] * 1000, repeats=2)

    bounded = gain()
    monkeypatch.setattr(allowance, "SHARE", 100)
    assert bounded == pytest.approx(gain()) and bounded > 1.25


def test_losses_at_a_high_temperature_do_not_stop_greedy_drafts(clock):
    engine = engine_with(clock, draft_model(clock, counting, share=0.1))
    engine.generate(
        [0] * 1500, Sampling(1.5, seed=1, max_tokens=400, stop_check=lambda ids: len(ids) > 12), Speculation()
    )
    assert not engine.generate([0], Sampling(1.5, seed=1, max_tokens=20), Speculation()).stats.draft_passes
    assert speedup(clock, engine, Sampling(0, max_tokens=50)) > 1.5


def test_a_models_debt_does_not_stop_lookups(clock):
    lookup = Counter()
    lookup.serves = lambda request: len(request.tokens) < 100
    engine = engine_with(clock, lookup, draft_model(clock, counting, share=0.1))
    for _ in range(10):
        engine.generate([0] * 1500, Sampling(0, stop_token_ids=[5]), Speculation())
    assert not engine.generate([0] * 100, Sampling(0, max_tokens=20), Speculation()).stats.draft_passes
    assert speedup(clock, engine, Sampling(0, max_tokens=20)) > 1.5


def test_one_stall_does_not_stop_a_good_drafter(clock):
    def stalling(tokens):
        clock[0] += 600 * (len(tokens) == 40)
        return counting(tokens)

    engine = engine_with(clock, draft_model(clock, stalling, share=0.1))
    reply = engine.generate([0], Sampling(0, max_tokens=200), Speculation())
    assert sum(reply.from_draft[-100:]) > 60


@pytest.mark.parametrize("at_load", [False, True])
@pytest.mark.parametrize("slowdowns", [(3, 3), (3, 20), (10, 100)])
def test_a_good_drafter_is_back_soon_after_a_busy_spell(clock, monkeypatch, slowdowns, at_load):
    def gain_after(target_slowdown, draft_slowdown):
        busy = [at_load]
        target = timed_target(clock, lambda rows: pass_seconds(rows) * target_slowdown ** busy[0])
        model = timed_target(clock, lambda rows: 0.1 * pass_seconds(rows) * draft_slowdown ** busy[0])
        engine = ToyEngine(target, [ModelDrafter(model, PassCosts.measure(model))], PassCosts.measure(target))
        busy[0] = True
        engine.generate([0] * 400, Sampling(0, max_tokens=64), Speculation())
        busy[0] = False
        engine.generate([0], Sampling(0, max_tokens=20), Speculation())
        return speedup(clock, engine, Sampling(0, max_tokens=200))

    quiet = gain_after(1, 1)
    assert gain_after(*slowdowns) > 0.95 * quiet > 1.5
    if slowdowns == (10, 100):
        monkeypatch.setattr(BusySpell, "has_ended", lambda self, slowness: False)
        assert gain_after(*slowdowns) < 1.1
