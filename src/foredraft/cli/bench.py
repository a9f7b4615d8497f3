import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from foredraft.chat.defaults import sampling_from
from foredraft.cli.flags import ModelFlags, SamplingFlags, SpeculationFlags, flag, suggest_distilling
from foredraft.cli.terminal import progress_bar
from foredraft.errors import InputError
from foredraft.files.writing import save


def bench(
    model: ModelFlags,
    sampling: SamplingFlags,
    speculation: SpeculationFlags,
    file: Annotated[Path | None, typer.Argument(help="Where --json saves. Default: standard output.")] = None,
    prompts: Annotated[Path | None, flag("JSON Lines, or a prompt a line. Default: bundled.")] = None,
    limit: Annotated[int | None, flag("Use only the first prompts.", min=1)] = None,
    as_json: Annotated[bool, flag("Give the result as JSON, in FILE if named.", "--json")] = False,
    plot: Annotated[Path | None, flag("Save a chart as .png, .svg or .pdf.")] = None,
) -> None:
    """Compare plain and speculative decoding. Greedy, up to 128 tokens, unless flags say otherwise."""
    from foredraft.jobs.bench import report
    from foredraft.jobs.bench.compare import BUNDLED, compare
    from foredraft.jobs.prompt_file import read_prompts

    if file and not as_json:
        raise InputError(f"to read {file} use --prompts {file}; to save the result there, --json {file}")
    records = read_prompts(prompts or BUNDLED)[:limit]
    options = sampling_from({"max_new_tokens": max(128, sampling.min_tokens or 0)}, sampling.given())
    drafting = speculation.speculation()
    if file:
        report.check_destination(file)
        if prompts and file.resolve() == prompts.resolve():
            raise InputError(f"the result would overwrite the prompts in {file}; name another file")
    if plot:
        report.check_destination(plot, plot=True)
    engine = replace(model, cache_dir="").load()  # every prompt must be cold

    with progress_bar() as progress:
        task = progress.add_task("Measuring", total=len(records))
        result = compare(
            engine, records, options, drafting, lambda: progress.update(task, advance=1, refresh=True)
        )

    text = json.dumps(json.loads(json.dumps(result), parse_constant=str), indent=1)  # JSON has no infinity
    if as_json and not file:
        print(text)
    Console(stderr=as_json and not file).print(report.table(result))
    suggest_distilling(engine)
    if file:
        save(file, f"{text}\n".encode())
    if plot:
        save(plot, report.plot(result, plot.suffix))
