"""The requests' bodies. A parameter that would be ignored is refused, unless ignoring it changes nothing."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from foredraft.decoding.options import Policy
from foredraft.server import settings

Item = TypeVar("Item")
Several = Annotated[list[Item], Field(fail_fast=True)]  # so that a long list of mistakes costs no time
Name = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$")]
Stop = Annotated[str, Field(max_length=settings.MAX_STOP_CHARACTERS)]
Penalty = Annotated[float | None, Field(ge=-2, le=2)]
Share = Annotated[float | None, Field(ge=0, le=1)]
Count = Annotated[int | None, Field(ge=1)]
Alternatives = Annotated[int | None, Field(ge=0, le=settings.MAX_LOGPROBS)]


class Part(BaseModel):
    """Clients send back whole messages, with keys of their own, so parts may have others."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        return (
            {key: value for key, value in data.items() if value is not None} if type(data) is dict else data
        )


class TextPart(Part):
    type: Literal["text"]
    text: str


class ImageUrl(Part):
    url: str


class ImagePart(Part):
    """The library also takes a file's path. No part here can name one."""

    type: Literal["image_url"]
    image_url: ImageUrl


class Called(Part):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Part):
    id: str = ""
    function: Called


class ChatMessage(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Several[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None
    name: str | None = None
    tool_calls: Several[ToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f'a {self.role} message needs "content"')
        return self


class Function(Part):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Part):
    type: Literal["function"]
    function: Function


class JsonSchema(Part):
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('"json_schema" goes with the type of that name')
        return self

    def enforced(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


class Prediction(Part):
    type: Literal["content"]
    content: str | Several[TextPart]

    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class StreamOptions(Part):
    include_usage: bool = False
    include_drafts: bool = False


class Drafting(Part):
    model_config = ConfigDict(extra="forbid")

    policy: Policy | None = None
    depth: int | None = None
    width: int | None = None
    ngram: bool | None = None


class SamplingBody(Part):
    """The parameters that are fields of `Sampling` as they stand."""

    temperature: Annotated[float | None, Field(ge=0, le=2)] = None
    top_p: Share = None
    top_k: Annotated[int | None, Field(ge=-1)] = None
    min_p: Share = None
    seed: Annotated[int | None, Field(ge=-(2**63), lt=2**64)] = None
    max_tokens: Count = None
    min_tokens: Annotated[int | None, Field(ge=0)] = None
    stop_token_ids: Annotated[Several[int], Field(max_length=settings.MAX_STOPS)] | None = None
    ignore_eos: bool | None = None
    repetition_penalty: Annotated[float | None, Field(gt=0)] = None
    presence_penalty: Penalty = None
    frequency_penalty: Penalty = None


class Body(SamplingBody):
    model_config = ConfigDict(extra="forbid")

    model: str = ""
    n: Annotated[int, Field(ge=1, le=settings.MAX_CHOICES)] = 1
    max_completion_tokens: Count = None
    stop: Stop | Annotated[Several[Stop], Field(max_length=settings.MAX_STOPS)] | None = None
    logit_bias: Annotated[
        dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] | None,
        Field(max_length=settings.MAX_BIASES),
    ] = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    prediction: Prediction | None = None
    speculation: Drafting = Drafting()
    user: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _not_too_wide(cls, data: Any) -> Any:
        """Each wrong key would be reported, at a cost."""
        objects = [data, data.get("logit_bias"), data.get("speculation")] if type(data) is dict else []
        if any(type(entry) is dict and len(entry) > settings.MAX_BIASES for entry in objects):
            raise ValueError(
                f"logit_bias, like any object of parameters, may have {settings.MAX_BIASES} keys"
            )
        return data


class ChatBody(Body):
    messages: Annotated[Several[ChatMessage], Field(min_length=1, max_length=settings.MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: Alternatives = None
    tools: Annotated[Several[Tool], Field(max_length=settings.MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    modalities: Several[Literal["text"]] | None = None
    # For OpenAI's own bookkeeping.
    metadata: dict[str, Any] | None = None
    store: bool | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None


class CompletionBody(Body):
    prompt: str | Several[str] | Several[int] | Several[Several[int]]
    logprobs: Alternatives = None
    echo: bool = False
    best_of: Literal[1] | None = None
    suffix: Literal[""] | None = None
