"""The figures at /metrics."""

import prometheus_client as prometheus

from foredraft.decoding.reply import Stats
from foredraft.engine import Engine

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._registry = engine, prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)

        def counter(name: str, about: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"foredraft_{name}", about, labels, registry=self._registry)

        def gauge(name: str, about: str) -> prometheus.Gauge:
            return prometheus.Gauge(f"foredraft_{name}", about, ["state"], registry=self._registry)

        def histogram(name: str, about: str) -> prometheus.Histogram:
            return prometheus.Histogram(f"foredraft_{name}", about, buckets=_SECONDS, registry=self._registry)

        self._requests = counter("requests", "Well-formed requests, by how they ended", "ending")
        self._tokens = counter("tokens", "Tokens of prompts, cached among those, and output", "kind")
        self._rounds = counter("rounds", "Rounds of drafting and verifying")
        self._drafted = counter("drafted_tokens", "Drafts that were verified", "drafter")
        self._accepted = counter("accepted_tokens", "Drafts that were accepted", "drafter")
        self._first_token = histogram("first_token_seconds", "Until a choice's first token")
        self._decoding = histogram("decode_seconds", "From a choice's first token to its last")
        self._choices = gauge("choices", "Choices in the engine")
        self._pages = gauge("kv_pages", "Pages of the target's KV cache")

    def count_request(self, ending: str) -> None:
        self._requests.labels(ending).inc()

    def count_choice(self, stats: Stats) -> None:
        tokens = {"prompt": stats.prompt_tokens, "cached": stats.cached_tokens, "output": stats.output_tokens}
        for counter, counts in (
            (self._tokens, tokens),
            (self._drafted, dict(stats.drafted_by)),  # copies: a dropped request may be in one more round
            (self._accepted, dict(stats.accepted_by)),
        ):
            for label, count in counts.items():
                counter.labels(label).inc(count)
        self._rounds.inc(stats.rounds)
        if stats.output_tokens:
            self._first_token.observe(stats.first_token_seconds)
            self._decoding.observe(stats.decode_seconds)

    def render(self) -> bytes:
        """Waits for the pass that is running."""
        scheduler = self._engine.core.scheduler
        with self._engine.shared.between_steps():
            self._choices.labels("running").set(len(scheduler.running))
            self._choices.labels("waiting").set(len(scheduler.waiting))
            for state, count in self._engine.target.page_counts().items():
                self._pages.labels(state).set(count)
        return prometheus.generate_latest(self._registry)
