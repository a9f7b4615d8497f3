"""`generate --input`: a file of prompts to a file of answers."""

import hashlib
import json
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from foredraft.answer_file import AnswerFile, answer_line
from foredraft.answering import OPTIONS, Defaults, Entry, answer_all
from foredraft.cli.flags import DEFAULT_MODEL, ModelFlags
from foredraft.cli.terminal import notes, progress_bar
from foredraft.errors import InputError
from foredraft.prompt_file import BadRecord, PromptRecord, read_entries


def generate_file(model: ModelFlags, defaults: Defaults, source: Path, output: Path | None) -> None:
    entries = read_entries(Path("/dev/stdin") if str(source) == "-" else source)
    _warn_of_unused_keys(entries)
    # Drafts do not change the text, so they may differ from one run to the next.
    settings = [model.model or DEFAULT_MODEL, model.weights, {**vars(defaults), "speculation": None}]
    keys = {id(entry): _key(entry, settings) for entry in entries}
    with ExitStack() as stack:
        write: Callable[[bytes], object]
        done, errors, write = Counter[str](), 0, _print
        if output and output.exists() and not output.is_file() and not output.is_dir():  # a pipe or a device
            write = stack.enter_context(output.open("wb", buffering=0)).write
        elif output and str(output) != "-":
            if output.exists() and source.exists() and output.samefile(source):
                raise InputError(
                    f"the answers would overwrite the prompts in {output}; name another --output"
                )
            answers = AnswerFile(output, list(keys.values()), stack)
            done, errors, write = answers.done, answers.errors, answers.append
        left = []
        for entry in entries:
            done[keys[id(entry)]] -= 1
            left += [entry] if done[keys[id(entry)]] < 0 else []
        if len(left) < len(entries):
            notes.print(f"{len(entries) - len(left)} of {len(entries)} prompts are in {output} already")

        outcomes = answer_all(model.load(), left, defaults) if left else ()
        with progress_bar(shown=bool(output) or not sys.stdout.isatty()) as progress:
            task = progress.add_task("Answering", total=len(entries), completed=len(entries) - len(left))
            for entry, outcome in outcomes:
                fields = {"error": outcome} if isinstance(outcome, str) else outcome.to_dict()
                write(answer_line(keys[id(entry)], {"id": entry.id, **fields}))
                errors += isinstance(outcome, str)
                progress.update(task, advance=1, refresh=True)
    notes.print(f'Answered {len(entries) - errors} of {len(entries)}; {errors} with an "error"')


def _print(line: bytes) -> None:
    sys.stdout.buffer.write(line)
    sys.stdout.buffer.flush()


def _key(entry: Entry, settings: object) -> str:
    content: object = entry.problem if isinstance(entry, BadRecord) else (entry.messages, _options(entry))
    return hashlib.sha256(json.dumps([entry.id, content, settings]).encode()).hexdigest()[:16]


def _options(record: PromptRecord) -> list[tuple[str, object]]:
    return [(name, record.options[name]) for name in sorted(record.options.keys() & OPTIONS)]


def _warn_of_unused_keys(entries: Sequence[Entry]) -> None:
    keys = {key for entry in entries if isinstance(entry, PromptRecord) for key in entry.options}
    if unused := sorted(keys - OPTIONS):
        warnings.warn(f"these keys are not options, and are ignored: {', '.join(unused[:10])}", stacklevel=1)
