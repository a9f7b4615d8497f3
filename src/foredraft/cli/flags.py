"""The flags that commands share. Each group is a dataclass, and `with_groups` spreads it over a command."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from foredraft.checkpoints.files import read_text
from foredraft.cli.terminal import notes
from foredraft.decoding.options import Sampling, Speculation
from foredraft.engine import Engine
from foredraft.errors import InputError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _panel(title: str) -> Callable[..., Any]:
    return lambda text, *names: typer.Option(*names, help=text, rich_help_panel=title, show_default=False)


_model, _sampling, _speculation, _chat = map(_panel, ("Model", "Sampling", "Speculation", "Chat"))


@dataclass
class ModelFlags:
    model: Annotated[str | None, _model("Hub id or folder. Default: SmolLM2-1.7B, drafted by 135M.")] = None
    draft: Annotated[str | None, _model("A head, a smaller model with the same tokenizer, or mtp.")] = None
    backend: Annotated[str, _model("auto (default), native or torch.")] = "auto"
    device: Annotated[str | None, _model("cpu, cuda, cuda:N or mps. Default: a GPU, if any.")] = None
    weights: Annotated[str | None, _model("Native: bf16, q8 (default) or q4. Torch: a dtype.")] = None
    draft_weights: Annotated[str | None, _model("The drafter's format.")] = None
    threads: Annotated[int | None, _model("Default: the physical cores available.")] = None
    cache_tokens: Annotated[int | None, _model("Size of the KV cache.")] = None

    def load(self) -> Engine:
        names = {"model": DEFAULT_MODEL, "draft": self.draft or DEFAULT_DRAFT} if self.model is None else {}
        return Engine.load(**{**vars(self), **names}, progress=lambda stage: notes.print(f"{stage} ..."))


@dataclass
class SamplingFlags:
    temperature: Annotated[float | None, _sampling("0 is greedy.")] = None
    top_k: Annotated[int | None, _sampling("Keep this many tokens.")] = None
    top_p: Annotated[float | None, _sampling("Keep this much probability.")] = None
    min_p: Annotated[float | None, _sampling("Keep tokens at least this share of the best.")] = None
    seed: Annotated[int | None, _sampling("One seed gives one text.")] = None
    max_tokens: Annotated[int | None, _sampling("Longest reply.")] = None
    min_tokens: Annotated[int | None, _sampling("Tokens before an end token may come.")] = None
    stop: Annotated[list[str] | None, _sampling("End before this text. May be repeated.")] = None
    stop_token_ids: Annotated[list[int] | None, _sampling("End at this token. May be repeated.")] = None
    ignore_eos: Annotated[bool, _sampling("Go on past the model's end tokens.", "--ignore-eos")] = False
    repetition_penalty: Annotated[float | None, _sampling("Divides logits of seen tokens.")] = None
    presence_penalty: Annotated[float | None, _sampling("Subtracted once for output tokens.")] = None
    frequency_penalty: Annotated[float | None, _sampling("Subtracted for each use.")] = None
    logit_bias: Annotated[list[str] | None, _sampling("ID=BIAS. May be repeated.")] = None
    logprobs: Annotated[int | None, _sampling("Alternatives to report with --json.")] = None

    def sampling(self, defaults: Mapping[str, Any]) -> Sampling:
        try:
            pairs = (entry.split("=") for entry in self.logit_bias or ())
            bias = {int(token): float(value) for token, value in pairs}
        except ValueError:
            raise InputError("--logit-bias takes a token id and a number, such as 260=-100") from None
        if self.top_k or self.top_p is not None or self.min_p:  # asking for a filter is asking to sample
            defaults = {**defaults, "temperature": defaults.get("temperature") or 1.0}
        return Sampling(**{**defaults, **_given(self), "logit_bias": bias})


@dataclass
class SpeculationFlags:
    policy: Annotated[str | None, _speculation("auto (default), off, fixed, adaptive or tiers.")] = None
    depth: Annotated[int | None, _speculation("Drafts in a row.")] = None
    width: Annotated[int | None, _speculation("Nodes in a level.")] = None
    max_rows: Annotated[int | None, _speculation("Rows that a round may verify.")] = None
    ngram: Annotated[bool, _speculation("Draft from repeats in the text.")] = True
    prediction: Annotated[str | None, _speculation("The reply that you expect.")] = None
    prediction_file: Annotated[Path | None, _speculation("The same, from a file.")] = None
    min_probability: Annotated[float | None, _speculation("End a branch below this.")] = None
    min_logit_gap: Annotated[float | None, _speculation("End a branch below this.")] = None
    min_acceptance: Annotated[float | None, _speculation("adaptive drafts less below this.")] = None
    draft_temperature: Annotated[float | None, _speculation("Default: the request's.")] = None
    draft_top_k: Annotated[int | None, _speculation("Tokens that a drafter considers.")] = None
    draft_top_p: Annotated[float | None, _speculation("Probability that it considers.")] = None
    acceptance: Annotated[
        str | None,
        _speculation("exact (default), rejection, or hot, which can change the text and may save no time."),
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
    system: Annotated[str | None, _chat("The system message.")] = None
    chat_template_kwargs: Annotated[str, _chat('JSON, such as {"enable_thinking": false}.')] = "{}"
    image: Annotated[list[Path] | None, _chat("A picture for the first question. May be repeated.")] = None
    colour: Annotated[bool, _chat("Colour the drafted tokens.", "--colour", "--color")] = False
    profile: Annotated[bool, _chat("Show where the time went.", "--profile")] = False

    def opening(self) -> list[dict[str, Any]]:
        return [] if self.system is None else [{"role": "system", "content": self.system}]

    def question(self, text: str, first: bool = True) -> dict[str, Any]:
        images = [{"type": "image", "image": path} for path in self.image or () if first]
        return {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}

    def template_arguments(self) -> dict[str, Any]:
        try:
            arguments = json.loads(self.chat_template_kwargs)
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            raise InputError('--chat-template-kwargs takes a JSON object, such as {"enable_thinking": false}')
        return arguments


def checkpoint_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """The `Sampling` fields that generation_config.json sets. As in transformers, it must ask to sample."""
    names = {"repetition_penalty": "repetition_penalty", "max_new_tokens": "max_tokens"}
    defaults: dict[str, Any] = {"temperature": 0.0}
    if generation_config.get("do_sample"):
        names |= {name: name for name in ("temperature", "top_k", "top_p", "min_p")}
        defaults = {}
    return defaults | {
        ours: generation_config[key] for key, ours in names.items() if generation_config.get(key) is not None
    }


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


def _given(flags: object) -> dict[str, Any]:
    return {name: value for name, value in vars(flags).items() if value is not None}
