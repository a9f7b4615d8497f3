"""Shows and saves a benchmark's result."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from foredraft.errors import InputError, require_extra

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def describe(setup: Mapping[str, Any]) -> str:
    drafted = f", drafted by {setup['draft']}" if setup["draft"] else ""
    hardware = f"{setup['cpu']}, {setup['isa']}, threads: {setup['threads']}"
    return f"{setup['model']} at {setup['weights']}{drafted}\n{hardware}"


def table(result: Mapping[str, Any]) -> Table:
    headings = (
        "plain\ntok/s",
        "drafted\ntok/s",
        "speed\n-up",
        "with\nprompt",
        "tokens\n/round",
        "first token\nplain/draft",
        "same\ntext",
    )
    columns = (Column(heading, justify="right", no_wrap=True) for heading in headings)
    caption = Text(describe(result["setup"]))
    shown = Table("task", *columns, box=box.SIMPLE_HEAD, pad_edge=False, padding=0, caption=caption)
    for task, row in [*result["tasks"].items(), ("overall", result["overall"])]:
        plain, speculative = row["plain"], row["speculative"]
        shown.add_row(
            Text(task),
            f"{plain['tokens_per_second']:.1f}",
            f"{speculative['tokens_per_second']:.1f}",
            f"{row['speedup']:.2f}x",
            f"{row['request_speedup']:.2f}x",
            f"{speculative['tokens_per_round']:.2f}",
            f"{plain['first_token_seconds']:.2f}/{speculative['first_token_seconds']:.2f} s",
            f"{row['same_text']}/{row['prompts']}",
            style="bold" if row is result["overall"] else None,
        )
    return shown


def check_destination(path: Path, *, plot: bool = False) -> None:
    """Refuses a path that cannot be written, before the minutes of measuring."""
    if plot and path.suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(f"the plot's name must end in one of {', '.join(PLOT_SUFFIXES)}, not {path}")
    if plot:
        require_extra("plot", "--plot", "matplotlib")
    written = path if os.path.exists(path) and not os.path.isfile(path) else path.parent
    if os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(written, os.W_OK):
        raise InputError(f"cannot write {path}; name a file in a folder that you can write to")


def plot(result: Mapping[str, Any], suffix: str) -> bytes:
    from matplotlib.figure import Figure  # an optional dependency

    names, rows = zip(*result["tasks"].items(), ("overall", result["overall"]), strict=True)
    figure = Figure(figsize=(8, 1.6 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for offset, way, colour in ((-0.2, "plain", "#9aa5b1"), (0.2, "speculative", "#1f6feb")):
        speeds = [row[way]["tokens_per_second"] for row in rows]
        bars = axes.barh([index + offset for index in range(len(rows))], speeds, 0.4, label=way, color=colour)
    axes.bar_label(bars, [f"{row['speedup']:.2f}x" for row in rows], padding=3)
    axes.set_yticks(range(len(rows)), names, parse_math=False)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("decoded tokens per second")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(describe(result["setup"]), fontsize="small", parse_math=False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format=suffix.lstrip(".").lower())
    return image.getvalue()
