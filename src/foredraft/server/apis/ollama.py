"""Ollama's API."""

import hashlib
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal

from fastapi import FastAPI
from pydantic import AliasChoices, Field

from foredraft import __version__
from foredraft.server.apis import history
from foredraft.server.apis.chat import Tool, ToolCall
from foredraft.server.apis.fields import (
    Alternatives,
    Body,
    Messages,
    Part,
    QueryBody,
    SamplingFields,
    Several,
    Stop,
    Stops,
    TokenLimit,
    Tools,
    Unsupported,
)
from foredraft.server.apis.writer import Event, Writer
from foredraft.server.http.encoding import json_pieces
from foredraft.server.http.failures import ApiError
from foredraft.server.models.loaded_model import LoadedModel
from foredraft.server.models.server import Server
from foredraft.server.replies.choices import Choice, ChoiceDelta, ScoredToken, text_of
from foredraft.server.replies.query import Constraint, Json, Query
from foredraft.server.replies.response_store import Client
from foredraft.text.infill import infill_layout
from foredraft.text.reply_parser import Piece

_API_VERSION = "0.13.0"  # editors refuse an Ollama that seems too old for tools
_NEVER = "9999-01-01T00:00:00Z"


def error_body(error: ApiError) -> Json:
    return {"error": error.message}


class OllamaOptions(SamplingFields):
    # The model is loaded once, by the server's flags.
    inert = (
        "num_batch",
        "num_gpu",
        "main_gpu",
        "num_thread",
        "use_mmap",
        "use_mlock",
        "numa",
        "low_vram",
        "f16_kv",
    )
    hints = ("num_ctx", "num_keep", "mirostat_tau", "mirostat_eta")

    num_predict: TokenLimit = None
    stop: Stop | Stops | None = None


class OllamaMessage(Part):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    thinking: str = ""
    images: Several[str] = []
    tool_calls: Messages[ToolCall] = []
    tool_name: str = ""
    tool_call_id: str = ""

    def for_template(self) -> Json:
        parts = [history.image_part(f"data:;base64,{data}") for data in self.images]
        parts += [history.text_part(self.content)] if self.content else []
        calls, others = [call.for_template() for call in self.tool_calls], {"tool_call_id": self.tool_call_id}
        return history.message(self.role, parts, calls, self.thinking, name=self.tool_name, **others)


class OllamaBody(QueryBody):
    inert = ("keep_alive",)

    stream: bool = True
    format: Literal["", "json"] | Json = ""
    options: OllamaOptions = OllamaOptions()
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = None

    def ollama_query(self, **fields: Any) -> Query:
        sampling = self.options.sampling(self.options.num_predict or None, self.options.stop)
        sampling["logprobs"] = (self.top_logprobs or 0) if self.logprobs else None
        schema = {"type": "object"} if self.format == "json" else self.format
        constraint = Constraint("json_schema", schema, strict=False) if schema else None
        return self.query(self.think, sampling=sampling, constraint=constraint, **fields)

    def loaded(self, model: LoadedModel, **fields: Any) -> Json:
        """Clients send an empty request to have the model loaded."""
        return _head(self.model or model.name) | fields | {"done": True, "done_reason": "load"}


class OllamaChatBody(OllamaBody):
    messages: Messages[OllamaMessage] = []
    tools: Tools[Tool] = []

    def answer(self, model: LoadedModel, client: Client) -> "OllamaWriter | Json":
        if not self.messages:
            return self.loaded(model, message={"role": "assistant", "content": ""})
        last = self.messages[-1]
        query = self.ollama_query(
            continues=last.role == "assistant" and bool(last.content) and not last.tool_calls,
            messages=history.link_results([message.for_template() for message in self.messages]),
            tools=[tool.function.neutral() for tool in self.tools],
        )
        return OllamaWriter(model, query, self.model)


class OllamaGenerateBody(OllamaBody):
    unsupported: ClassVar[Unsupported] = {
        "template": (("",), "this server runs no template that a request brings")
    }

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: Several[str] = []
    raw: bool = False
    context: Several[int] = []

    def answer(self, model: LoadedModel, client: Client) -> "OllamaWriter | Json":
        if not (self.prompt or self.suffix or self.images):
            return self.loaded(model, response="")
        if self.raw or self.suffix or not model.engine.tokenizer.has_chat_template:
            if self.system or self.images or (self.context and (self.raw or self.suffix)):
                raise ApiError(
                    400, "system, images and context need a chat template, without raw or a suffix"
                )
            prompt: Any = self.prompt
            if self.context:
                model.request_builder.check_length(len(prompt), "prompt")
                prompt = [*self.context, *model.engine.tokenizer.encode(prompt)]
            query = self.ollama_query(prompts=[prompt], suffix=self.suffix)
        else:
            messages = [history.message("system", self.system)] if self.system else []
            messages.append(
                OllamaMessage(role="user", content=self.prompt, images=self.images).for_template()
            )
            query = self.ollama_query(messages=messages, earlier_tokens=self.context)
        return GenerateWriter(model, query, self.model)


class OllamaShowBody(Body):
    inert = ("verbose",)

    model: Annotated[str, Field(validation_alias=AliasChoices("model", "name"))] = ""

    def answer(self, model: LoadedModel, client: Client) -> Json:
        engine, details = model.engine, _details(model)
        capabilities = {
            "completion": True,
            "tools": engine.tokenizer.has_chat_template,
            "thinking": engine.chat.formats.reasons,
            "vision": engine.takes_images,
            "insert": infill_layout(engine.tokenizer) is not None,
        }
        family = details["family"]
        return {
            **dict.fromkeys(("license", "modelfile", "parameters"), ""),
            "template": engine.tokenizer.template_source,
            "details": details,
            "model_info": {
                "general.architecture": family,
                f"{family}.context_length": engine.target.context_length,
            },
            "capabilities": [name for name, present in capabilities.items() if present],
            "modified_at": _timestamp(time.time()),
        }


class OllamaWriter(Writer):
    """A stream has a JSON object on each line."""

    media_type = "application/x-ndjson"

    def __init__(self, model: LoadedModel, query: Query, name: str) -> None:
        super().__init__(model, query)
        self._name, self._started = name or model.name, time.perf_counter()

    def whole(self) -> Json:
        choice = self.choices[0]
        return self._line(choice.blocks(), choice.scored) | self._ending()

    def step(self, choice: Choice, step: ChoiceDelta) -> Iterable[Event]:
        if step.pieces or step.scored:
            yield self._line(step.pieces, step.scored)

    def closing(self) -> Iterable[Event]:
        yield self._line([], []) | self._ending()

    def failure(self, error: ApiError) -> Iterable[Event]:
        yield error_body(error)

    def keep_alive(self) -> str:
        """The format has no comments, so this is a line with no text."""
        return "".join(self.frame(self._line([], [])))

    def frame(self, event: Event) -> Iterator[str]:
        yield from json_pieces(event)
        yield "\n"

    def _line(self, pieces: Sequence[Piece], scored: Sequence[ScoredToken]) -> Json:
        logprobs = {"logprobs": self.logprob_entries(scored)} if scored else {}
        return _head(self._name) | self._texts(pieces) | logprobs | {"done": False}

    def _texts(self, pieces: Sequence[Piece]) -> Json:
        choice, made = self.choices[0], [piece for piece in pieces if piece.kind == "call"]
        calls = [
            {
                "id": choice.call_id(index),
                "function": {"index": index, "name": name, "arguments": json.loads(text)},
            }
            for index, (_, text, name) in enumerate(made, choice.calls - len(made))
        ]
        optional = {"thinking": text_of(pieces, "reasoning"), "tool_calls": calls}
        message = {"role": "assistant", "content": text_of(pieces, "content")}
        return {"message": message | {name: value for name, value in optional.items() if value}}

    def _ending(self) -> Json:
        choice = self.choices[0]
        seconds = {
            "total_duration": time.perf_counter() - self._started,
            "load_duration": 0,
            "prompt_eval_duration": choice.stats.first_token_seconds,
            "eval_duration": choice.stats.decode_seconds,
        }
        return {
            "done": True,
            "done_reason": "length" if choice.ending == "length" else "stop",
            "prompt_eval_count": choice.stats.prompt_tokens,
            "eval_count": choice.stats.output_tokens,
            **{name: round(value * 1e9) for name, value in seconds.items()},
        }


class GenerateWriter(OllamaWriter):
    def _texts(self, pieces: Sequence[Piece]) -> Json:
        thinking = text_of(pieces, "reasoning")
        return {"response": text_of(pieces, "content")} | ({"thinking": thinking} if thinking else {})

    def _ending(self) -> Json:
        request = self.choices[0].request
        return super()._ending() | {"context": request.tokens if request else []}


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def _head(model: str) -> Json:
    return {"model": model, "created_at": _timestamp(time.time())}


def _details(model: LoadedModel) -> Json:
    family = str(model.engine.checkpoint.config.get("model_type", ""))
    unknown = dict.fromkeys(("parent_model", "format", "parameter_size"), "")
    return unknown | {
        "family": family,
        "families": [family],
        "quantization_level": model.engine.setup.weights,
    }


def add_routes(app: FastAPI, server: Server) -> None:
    digest = hashlib.sha256(server.model.name.encode(errors="replace")).hexdigest()
    size = getattr(server.model.engine.target, "weight_bytes", 0)
    card = {
        "name": server.model.name,
        "model": server.model.name,
        "size": size,
        "digest": digest,
        "details": _details(server.model),
    }

    @app.get("/api/tags")
    async def tags() -> Json:
        return {"models": [card | {"modified_at": _timestamp(server.created)}]}

    @app.get("/api/ps")
    async def running() -> Json:
        on_gpu = size if server.model.engine.setup.device != "cpu" else 0
        held = {
            "expires_at": _NEVER,
            "size_vram": on_gpu,
            "context_length": server.model.engine.target.context_length,
        }
        return {"models": [card | held]}

    @app.get("/api/version")
    async def version() -> Json:
        return {"version": _API_VERSION, "foredraft": __version__}
