"""The flags that commands share. Each group is a dataclass, and `with_groups` spreads it over a command."""

import functools
import inspect
import json
import math
import shlex
import warnings
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foredraft.chat.defaults import check_modelfile
from foredraft.cli.attachments import Attachment, read_image
from foredraft.cli.terminal import inert, notes, show_stage
from foredraft.decoding.options import Sampling, Speculation
from foredraft.errors import InputError
from foredraft.files.reading import read_text
from foredraft.text.gbnf import to_lark

if TYPE_CHECKING:
    from foredraft.engine import Engine

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
THINKING_LEVELS = ("low", "medium", "high")


def flag(text: str, *names: str, **more: Any) -> Any:
    """An option whose help says what its default is."""
    return typer.Option(*names, help=text, show_default=False, **more)


def local_model_names(incomplete: str) -> list[str]:
    """The names of this machine's models that begin with the typed text, for shell completion."""
    from foredraft.checkpoints.inventory import local_models

    return [model.name for model in local_models() if model.name.startswith(incomplete)]


def model_flag(text: str) -> Any:
    return flag(text, "--model", "-m", autocompletion=local_model_names)


@dataclass
class ModelFlags:
    model: Annotated[
        str | None, model_flag("Hub id, folder, GGUF file or Ollama name. Default: SmolLM2.")
    ] = None
    draft: Annotated[str, flag("auto (default), none, mtp, a head or a smaller model.")] = "auto"
    backend: Annotated[str, flag("auto (default), native, cuda or torch.")] = "auto"
    device: Annotated[str | None, flag("cpu, cuda, cuda:N or mps. Default: a GPU, if any.")] = None
    weights: Annotated[
        str | None, flag("bf16, q8 (default), q6 or q4, or a dtype for PyTorch's own arithmetic.")
    ] = None
    draft_weights: Annotated[str | None, flag("The drafter's format.")] = None
    threads: Annotated[int | None, flag("Default: the physical cores available.")] = None
    cache_tokens: Annotated[int | None, flag("Size of the KV cache.")] = None
    kv_cache: Annotated[str, flag("The KV cache's format: f16 (default) or q8.")] = "f16"
    cache_dir: Annotated[str | None, flag("Keep prompts here across runs. Default: FOREDRAFT_CACHE_DIR.")] = (
        None
    )
    cache_dir_gb: Annotated[float, flag("The most that it may hold. Default: 10.")] = 10
    history: Annotated[bool | None, flag("Draft from earlier requests. On in chat and with --input.")] = None
    corpus: Annotated[list[str] | None, flag("Draft from this file or folder. May be repeated.")] = None
    chat_template: Annotated[
        str | None, flag("A Jinja file, or a name such as chatml, in place of the model's.")
    ] = None
    mmproj: Annotated[str | None, flag("A GGUF model's image projector. Default: one beside it.")] = None

    @property
    def name(self) -> str:
        return DEFAULT_MODEL if self.model is None else self.model

    def wants_drafter(self, speculation: Speculation) -> bool:
        """Whether to load a drafter. A named one loads even under `--policy off`, so that a typo shows."""
        return speculation.policy != "off" or self.draft != "auto"

    def load(self, history: bool = False, drafts: bool = True) -> "Engine":
        """Loads the engine. `history` is this command's default for `--history`."""
        from foredraft.engine import Engine

        arguments: dict[str, Any] = vars(self) | {"model": self.name, "draft": self.draft if drafts else None}
        if self.history is None:
            arguments["history"] = history
        engine = Engine.load(**arguments, progress=show_stage)
        check_modelfile(engine.checkpoint.modelfile)
        return engine


@dataclass
class DecodingFlags:
    temperature: Annotated[float | None, flag("0 is greedy.")] = None
    top_k: Annotated[int | None, flag("Keep this many tokens.")] = None
    top_p: Annotated[float | None, flag("Keep this much probability.")] = None
    min_p: Annotated[float | None, flag("Keep tokens at least this share of the best.")] = None
    seed: Annotated[int | None, flag("One seed gives one text.")] = None
    max_tokens: Annotated[int | None, flag("Longest reply.")] = None
    min_tokens: Annotated[int | None, flag("Shortest reply.")] = None
    thinking_budget: Annotated[int | None, flag("Most tokens of reasoning before the answer.")] = None
    stop: Annotated[list[str] | None, flag("End before this text. May be repeated.")] = None
    stop_token_ids: Annotated[list[int] | None, flag("End at this token. May be repeated.")] = None
    ignore_eos: Annotated[bool, flag("Go on past end-of-sequence tokens.", "--ignore-eos")] = False
    repetition_penalty: Annotated[float | None, flag("Divides logits of seen tokens.")] = None
    repeat_last_n: Annotated[int | None, flag("Penalize only so many of the last tokens.")] = None
    presence_penalty: Annotated[float | None, flag("Subtracted once for output tokens.")] = None
    frequency_penalty: Annotated[float | None, flag("Subtracted for each use.")] = None
    logit_bias: Annotated[list[str] | None, flag("ID=BIAS. May be repeated.")] = None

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
    logprobs: Annotated[int | None, flag("Alternatives to report with --json.")] = None
    json_schema: Annotated[str | None, flag("Hold the reply to this schema: JSON, or a file.")] = None
    regex: Annotated[str | None, flag("Hold the reply to this pattern.")] = None
    grammar: Annotated[Path | None, flag("Hold the reply to the Lark or GBNF grammar in this file.")] = None

    def given(self) -> dict[str, Any]:
        given = super().given()
        if self.json_schema is not None and not self.json_schema.lstrip().startswith("{"):
            given["json_schema"] = read_text(Path(self.json_schema))
        if self.grammar:
            given["grammar"] = to_lark(read_text(self.grammar), str(self.grammar), most=math.inf)
        Sampling(**given)  # a bad flag fails before the model loads
        return given


@dataclass
class SpeculationFlags:
    policy: Annotated[str | None, flag("auto (default), off, fixed, adaptive or tiers.")] = None
    depth: Annotated[int | None, flag("Drafts in a row.")] = None
    width: Annotated[int | None, flag("Nodes in a level.")] = None
    max_rows: Annotated[int | None, flag("Rows that a round may verify.")] = None
    ngram: Annotated[bool, flag("Draft from repeats in the text.")] = True
    prediction: Annotated[str | None, flag("The reply that you expect.")] = None
    prediction_file: Annotated[Path | None, flag("The same, from a file.")] = None
    min_probability: Annotated[float | None, flag("End a branch below this.")] = None
    min_logit_gap: Annotated[float | None, flag("End a branch below this.")] = None
    min_acceptance: Annotated[float | None, flag("adaptive drafts less below this.")] = None
    draft_temperature: Annotated[float | None, flag("Default: the request's.")] = None
    draft_top_k: Annotated[int | None, flag("Tokens that a drafter considers.")] = None
    draft_top_p: Annotated[float | None, flag("Probability that it considers.")] = None
    acceptance: Annotated[
        str | None,
        flag("exact (default), rejection, or hot, which can change the text and may save no time."),
    ] = None

    def speculation(self) -> Speculation:
        given = _given(self)
        if path := given.pop("prediction_file", None):
            if self.prediction is not None:
                raise InputError("give --prediction or --prediction-file, not both")
            given["prediction"] = read_text(path)
        return Speculation(**given)


@dataclass
class TemplateFlags:
    think: Annotated[bool | None, flag("Turn the model's reasoning on or off.", "--think/--no-think")] = None
    reasoning_effort: Annotated[str | None, flag("low, medium or high, if the model has levels.")] = None
    chat_template_kwargs: Annotated[str, flag("A JSON object of variables for the chat template.")] = "{}"

    def template_arguments(self) -> dict[str, Any]:
        try:
            arguments = json.loads(self.chat_template_kwargs)
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            raise InputError('--chat-template-kwargs takes a JSON object, such as {"enable_thinking": false}')
        return arguments | thinking_arguments(self.think, self.reasoning_effort)


def thinking_arguments(think: bool | None, effort: str | None = None) -> dict[str, Any]:
    """The chat template's variables that turn reasoning on or off, and set its level."""
    if effort is not None:
        if think is False:
            raise InputError("give --no-think or --reasoning-effort, not both")
        return {"enable_thinking": effort != "none", "reasoning_effort": effort}
    return {} if think is None else {"enable_thinking": think}


def suggest_distilling(engine: "Engine") -> None:
    """Names the command that would make a better drafter, if the general one is in use."""
    if engine.has_general_drafter:
        narrow = ["--weights", form] if (form := engine.setup.weights) in ("q4", "q6") else []
        command = f"foredraft train {shlex.join(['--model', engine.setup.model, *narrow])} --kind draft"
        notes.print(inert(f"To teach the drafter how this model writes: {command}"), style="dim")


def warn_if_thinking_is_fixed(engine: "Engine") -> None:
    """Warns that the model's chat template writes the same prompt with reasoning on and off."""
    question = [{"role": "user", "content": "Hello"}]
    if not engine.tokenizer.is_for_chat or engine.encode(question, thinking_arguments(True)) == engine.encode(
        question, thinking_arguments(False)
    ):
        warnings.warn("this model's chat template cannot turn thinking on or off", stacklevel=1)


@dataclass
class ChatFlags(TemplateFlags):
    system: Annotated[str | None, flag("The system message.")] = None
    file: Annotated[
        list[Path] | None, flag("A text for the first question; - is standard input. May be repeated.")
    ] = None
    image: Annotated[list[Path] | None, flag("A picture for the first question. May be repeated.")] = None
    colour: Annotated[bool, flag("Colour the drafted tokens.", "--colour", "--color")] = False
    profile: Annotated[bool, flag("Show where the time went.", "--profile")] = False

    def attachments(self) -> tuple[list[Attachment], list[dict[str, Any]]]:
        """Reads the first question's files and images."""
        return list(map(Attachment.read, self.file or ())), list(map(read_image, self.image or ()))


@dataclass
class FileFlags:
    source: Annotated[Path | None, flag("A file of prompts, or a table; - is standard input.", "--input")] = (
        None
    )
    template: Annotated[str | None, flag("Makes a prompt of each row: 'Classify: {review}'.")] = None
    encoding: Annotated[str | None, flag("The input's, if not Unicode, such as cp1252.")] = None
    output: Annotated[Path | None, flag("For the answers. The same command resumes a killed run.")] = None
    csv: Annotated[bool, flag("Write a table in input order, as a .csv --output does.", "--csv")] = False
    keep_columns: Annotated[bool, flag("Copy the input's columns to the answers.", "--keep-columns")] = False
    schema_columns: Annotated[
        bool, flag("Give each field of --json-schema a column in the table.", "--schema-columns")
    ] = False
    fail_on_error: Annotated[bool, flag("Exit with 1 if any prompt failed.", "--fail-on-error")] = False


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wraps a command so that each field of its dataclass parameters becomes a flag."""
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
    for group in groups.values():
        flat += inspect.signature(group).parameters.values()
    spread.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return spread


def _given(flags: object) -> dict[str, Any]:
    return {name: value for name, value in vars(flags).items() if value is not None}
