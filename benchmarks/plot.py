"""python -m benchmarks.plot RESULTS IMAGE: draws the chart in docs/performance.md."""

import json
from pathlib import Path

import typer
from matplotlib.figure import Figure


def main(results: Path, image: Path) -> None:
    passes, *races = (json.loads((results / f"{name}.json").read_text()) for name in ("passes", "q8", "bf16"))
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    speeds, costs = figure.subplots(1, 2)

    for weights, race in zip(("q8", "bf16"), races, strict=True):
        for name, contender in race["contenders"].items():
            if name.endswith("at 0.7"):
                continue
            peer, _, setting = name.partition(", ")
            drafts = not (setting or name).startswith("plain")
            label = f"{peer if setting else 'foredraft'}, {weights}, {'drafted' if drafts else 'plain'}"
            bar = speeds.barh(
                label, contender["tokens_per_second"], color="#9aa5b1" if setting else "#1f6feb"
            )
            speeds.bar_label(bar, fmt="%.1f", padding=3)
    speeds.invert_yaxis()
    speeds.set(xlabel="decoded tokens per second, greedy", xmargin=0.1)

    for name, measured in passes.items():
        if isinstance(measured, dict) and "milliseconds" in measured:
            times = {int(rows): time for rows, time in measured["milliseconds"].items() if int(rows) <= 16}
            costs.plot(list(times), list(times.values()), marker=".", label=name)
    costs.set(xlabel="rows in a pass", ylabel="milliseconds", ylim=(0, None))
    costs.legend(frameon=False)

    for axes in (speeds, costs):
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(
        "SmolLM2-1.7B on {cpu}, {isa}, {threads} threads".format(**passes["setup"]), fontsize="medium"
    )
    figure.savefig(image, dpi=100)


if __name__ == "__main__":
    typer.run(main)
