"""The flags that commands share. Each group is a dataclass, and `with_groups` spreads it over a command."""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foredraft.cli.attachments import Attachment, read_image
from foredraft.cli.terminal import inert, notes
from foredraft.decoding.options import Sampling, Speculation
from foredraft.defaults import check_modelfile
from foredraft.errors import InputError
from foredraft.files import read_text
from foredraft.text.gbnf import is_gbnf, to_lark

if TYPE_CHECKING:
    from foredraft.engine import Engine

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def _flag(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, show_default=False)


@dataclass
class ModelFlags:
    model: Annotated[str | None, _flag("Hub id, folder, GGUF file or Ollama name. Default: SmolLM2.")] = None
    draft: Annotated[str, _flag("auto (default), none, mtp, a head or a smaller model.")] = "auto"
    backend: Annotated[str, _flag("auto (default), native or torch.")] = "auto"
    device: Annotated[str | None, _flag("cpu, cuda, cuda:N or mps. Default: a GPU, if any.")] = None
    weights: Annotated[str | None, _flag("Native: bf16, q8 (default), q6 or q4. Torch: a dtype.")] = None
    draft_weights: Annotated[str | None, _flag("The drafter's format.")] = None
    threads: Annotated[int | None, _flag("Default: the physical cores available.")] = None
    cache_tokens: Annotated[int | None, _flag("Size of the KV cache.")] = None
    kv_cache: Annotated[str, _flag("The KV cache's format: f16 (default) or q8.")] = "f16"
    cache_dir: Annotated[
        str | None, _flag("Keep prompts here across runs. Default: FOREDRAFT_CACHE_DIR.")
    ] = None
    cache_dir_gb: Annotated[float, _flag("The most that it may hold. Default: 10.")] = 10
    history: Annotated[bool | None, _flag("Draft from earlier requests. On in chat and with --input.")] = None
    corpus: Annotated[list[str] | None, _flag("Draft from this file or folder. May be repeated.")] = None
    chat_template: Annotated[
        str | None, _flag("A Jinja file, or a name such as chatml, in place of the model's.")
    ] = None

    def arguments(self) -> dict[str, Any]:
        """The arguments of `Engine.load`."""
        return vars(self) | ({"model": DEFAULT_MODEL} if self.model is None else {})

    def wants_drafter(self, speculation: Speculation) -> bool:
        """One that was named is loaded even under `--policy off`, so that a mistake in it shows."""
        return speculation.policy != "off" or self.draft != "auto"

    def load(self, history: bool = False, drafts: bool = True) -> "Engine":
        """`history` is the command's default for that flag."""
        from foredraft.engine import Engine

        arguments: dict[str, Any] = self.arguments() | ({} if drafts else {"draft": None})
        if arguments.get("history", False) is None:
            arguments["history"] = history
        engine = Engine.load(**arguments, progress=lambda stage: notes.print(f"{inert(stage)} ..."))
        check_modelfile(engine.checkpoint.modelfile)
        return engine


@dataclass
class DecodingFlags:
    temperature: Annotated[float | None, _flag("0 is greedy.")] = None
    top_k: Annotated[int | None, _flag("Keep this many tokens.")] = None
    top_p: Annotated[float | None, _flag("Keep this much probability.")] = None
    min_p: Annotated[float | None, _flag("Keep tokens at least this share of the best.")] = None
    seed: Annotated[int | None, _flag("One seed gives one text.")] = None
    max_tokens: Annotated[int | None, _flag("Longest reply.")] = None
    min_tokens: Annotated[int | None, _flag("Shortest reply.")] = None
    stop: Annotated[list[str] | None, _flag("End before this text. May be repeated.")] = None
    stop_token_ids: Annotated[list[int] | None, _flag("End at this token. May be repeated.")] = None
    ignore_eos: Annotated[bool, _flag("Go on past end-of-sequence tokens.", "--ignore-eos")] = False
    repetition_penalty: Annotated[float | None, _flag("Divides logits of seen tokens.")] = None
    repeat_last_n: Annotated[int | None, _flag("Penalize only so many of the last tokens.")] = None
    presence_penalty: Annotated[float | None, _flag("Subtracted once for output tokens.")] = None
    frequency_penalty: Annotated[float | None, _flag("Subtracted for each use.")] = None
    logit_bias: Annotated[list[str] | None, _flag("ID=BIAS. May be repeated.")] = None

    def given(self) -> dict[str, Any]:
        """The flags that were given, as arguments of `Sampling`."""
        try:
            pairs = (entry.split("=") for entry in self.logit_bias or ())
            bias = {int(token): float(value) for token, value in pairs}
        except ValueError:
            raise InputError("--logit-bias takes a token id and a number, such as 260=-100") from None
        return _given(self) | {"logit_bias": bias}


@dataclass
class SamplingFlags(DecodingFlags):
    logprobs: Annotated[int | None, _flag("Alternatives to report with --json.")] = None
    json_schema: Annotated[str | None, _flag("Hold the reply to this schema: JSON, or a file.")] = None
    regex: Annotated[str | None, _flag("Hold the reply to this pattern.")] = None
    grammar: Annotated[Path | None, _flag("Hold the reply to the Lark or GBNF grammar in this file.")] = None

    def given(self) -> dict[str, Any]:
        given = super().given()
        if self.json_schema is not None and not self.json_schema.lstrip().startswith("{"):
            given["json_schema"] = read_text(Path(self.json_schema))
        if self.grammar:
            given["grammar"] = _read_grammar(self.grammar)
        Sampling(**given)  # a bad flag fails before the model loads
        return given


@dataclass
class SpeculationFlags:
    policy: Annotated[str | None, _flag("auto (default), off, fixed, adaptive or tiers.")] = None
    depth: Annotated[int | None, _flag("Drafts in a row.")] = None
    width: Annotated[int | None, _flag("Nodes in a level.")] = None
    max_rows: Annotated[int | None, _flag("Rows that a round may verify.")] = None
    ngram: Annotated[bool, _flag("Draft from repeats in the text.")] = True
    prediction: Annotated[str | None, _flag("The reply that you expect.")] = None
    prediction_file: Annotated[Path | None, _flag("The same, from a file.")] = None
    min_probability: Annotated[float | None, _flag("End a branch below this.")] = None
    min_logit_gap: Annotated[float | None, _flag("End a branch below this.")] = None
    min_acceptance: Annotated[float | None, _flag("adaptive drafts less below this.")] = None
    draft_temperature: Annotated[float | None, _flag("Default: the request's.")] = None
    draft_top_k: Annotated[int | None, _flag("Tokens that a drafter considers.")] = None
    draft_top_p: Annotated[float | None, _flag("Probability that it considers.")] = None
    acceptance: Annotated[
        str | None,
        _flag("exact (default), rejection, or hot, which can change the text and may save no time."),
    ] = None

    def speculation(self) -> Speculation:
        given = _given(self)
        if path := given.pop("prediction_file", None):
            if self.prediction is not None:
                raise InputError("give --prediction or --prediction-file, not both")
            given["prediction"] = read_text(path)
        return Speculation(**given)


@dataclass
class ChatFlags:
    system: Annotated[str | None, _flag("The system message.")] = None
    chat_template_kwargs: Annotated[str, _flag('JSON, such as {"enable_thinking": false}.')] = "{}"
    file: Annotated[
        list[Path] | None, _flag("A text for the first question; - is standard input. May be repeated.")
    ] = None
    image: Annotated[list[Path] | None, _flag("A picture for the first question. May be repeated.")] = None
    colour: Annotated[bool, _flag("Colour the drafted tokens.", "--colour", "--color")] = False
    profile: Annotated[bool, _flag("Show where the time went.", "--profile")] = False

    def opening(self) -> list[dict[str, Any]]:
        return [] if self.system is None else [{"role": "system", "content": self.system}]

    def attachments(self) -> tuple[list[Attachment], list[dict[str, Any]]]:
        """Reads the first question's files and images."""
        return list(map(Attachment.read, self.file or ())), list(map(read_image, self.image or ()))

    def template_arguments(self) -> dict[str, Any]:
        try:
            arguments = json.loads(self.chat_template_kwargs)
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            raise InputError('--chat-template-kwargs takes a JSON object, such as {"enable_thinking": false}')
        return arguments


@dataclass
class FileFlags:
    source: Annotated[
        Path | None, _flag("A file of prompts, or a table; - is standard input.", "--input")
    ] = None
    template: Annotated[str | None, _flag("Makes a prompt of each row: 'Classify: {review}'.")] = None
    encoding: Annotated[str | None, _flag("The input's, if not Unicode, such as cp1252.")] = None
    output: Annotated[Path | None, _flag("For the answers. The same command resumes a killed run.")] = None
    csv: Annotated[bool, _flag("Write a table in input order, as a .csv --output does.", "--csv")] = False
    keep_columns: Annotated[bool, _flag("Copy the input's columns to the answers.", "--keep-columns")] = False
    fail_on_error: Annotated[bool, _flag("Exit with 1 if any prompt failed.", "--fail-on-error")] = False


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer a dataclass parameter as its fields, and hands the command the dataclass."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in parameters.items() if is_dataclass(p.annotation)
    }

    @functools.wraps(command)
    def spread(**values: Any) -> None:
        made = {
            name: group(**{f.name: values.pop(f.name) for f in fields(group)})
            for name, group in groups.items()
        }
        command(**values, **made)

    flat = [parameter for name, parameter in parameters.items() if name not in groups]
    flat += [
        parameter for group in groups.values() for parameter in inspect.signature(group).parameters.values()
    ]
    spread.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return spread


def _read_grammar(path: Path) -> str:
    """A grammar file as Lark, converted if it is llama.cpp's GBNF."""
    text = read_text(path)
    return to_lark(text, str(path)) if is_gbnf(text) else text


def _given(flags: object) -> dict[str, Any]:
    return {name: value for name, value in vars(flags).items() if value is not None}
