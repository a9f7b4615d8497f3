"""The second stage: gradient steps until the time is up, with reports and checkpoints."""

import time
from typing import Any

from foredraft.training.job import Display, Job
from foredraft.training.optimizer import Lesson, Optimizer
from foredraft.training.run_folder import RunFolder

_LEAST_REPORT_SECONDS = 30  # between reports, so that evaluation takes little of a short run
_CHECKPOINT_SECONDS = 120


def fit(lesson: Lesson, run: RunFolder, job: Job, spent: float, display: Display) -> list[dict[str, Any]]:
    """Returns the learning curve. `spent` is the seconds that the run took before its first step."""
    optimizer = Optimizer(lesson, job.seed)
    state: dict[str, Any] = {"before": spent, "seconds": 0.0, "curve": []}
    if saved := run.load("checkpoint"):
        optimizer.restore(saved.pop("optimizer"))
        state = saved
    budget = max(60 * job.minutes - state["before"], 6 * job.minutes)  # a slow model may overrun its share
    stored = reported = time.monotonic()
    began, curve = stored - state["seconds"], state["curve"]
    while True:
        state["seconds"], rows = time.monotonic() - began, optimizer.counts["rows"]
        progress = max(state["seconds"] / budget, rows / (job.most_epochs * lesson.rows))
        due = progress * lesson.reports >= len(curve) and time.monotonic() - reported > _LEAST_REPORT_SECONDS
        if reports := progress >= 1 or due or not curve:
            minutes = (state["before"] + state["seconds"]) / 60
            acceptance = lesson.acceptance()
            curve.append({"minutes": minutes, "rows": rows, "acceptance_by_depth": acceptance})
            shares = " ".join(f"{share:.1%}" for share in acceptance)
            display.say(f"{minutes:.1f} minutes: held-out acceptance by depth {shares}")
            reported = time.monotonic()
        if reports or time.monotonic() - stored > _CHECKPOINT_SECONDS:
            run.store("checkpoint", state | {"optimizer": optimizer.state()})
            stored = time.monotonic()
        if progress >= 1:
            return list(curve)
        display.advance(f"Training: loss {optimizer.step(progress):.2f}", progress)
