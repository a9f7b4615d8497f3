"""Drafts for recorded replies, for `benchmarks.translation`. Version 0.2.0 can run it too.

The target is a tiny random model with the right tokenizer, whose choices are replaced by the recorded ones.
"""

import json
import sys

from foredraft import Engine, Sampling, Speculation
from foredraft.decoding.sampler import Sampler

BATCH = 8

target, draft, replies, speculation = json.load(sys.stdin)
recorded = {}
Sampler.is_greedy = False  # so that every token goes through `choose`
Sampler.choose = lambda sampler, scores, row: next(recorded[sampler])

engine = Engine.load(target, draft, threads=1, cache_tokens=32768)
requests = []
for prompt, reply in replies:
    sampling = Sampling(0, max_tokens=len(reply), ignore_eos=True)
    requests += engine.requests(prompt, [sampling], Speculation(**speculation), None)
    recorded[requests[-1].sampler] = iter(reply)
for start in range(0, len(requests), BATCH):
    for _ in engine.shared.run(requests[start : start + BATCH]):
        pass
assert [request.output for request in requests] == [reply for _, reply in replies]
print(sum(len(reply) - 1 for _, reply in replies) / sum(request.stats.rounds for request in requests))
