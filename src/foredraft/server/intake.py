"""Turns a request's body into the engine's requests, each with the choice that will present it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from foredraft.decoding.options import Speculation
from foredraft.decoding.request import Request
from foredraft.defaults import sampling_from
from foredraft.engine import Engine, Prompt
from foredraft.server.bodies import Body, ChatBody, CompletionBody, Function, SamplingBody, Tool
from foredraft.server.choices import ChatChoice, Choice, TextChoice
from foredraft.server.failures import ApiError
from foredraft.server.reply_grammar import ReplyGrammar
from foredraft.server.reply_parser import THINK_OPEN
from foredraft.server.settings import MAX_CHARACTERS_A_TOKEN, MAX_CHOICES, Settings
from foredraft.server.tools import ToolPrompter

_COMPLETION_TOKENS = 16  # OpenAI's default on that route


def prompts_of(body: CompletionBody) -> Sequence[Any]:
    prompt = body.prompt
    prompts = [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else prompt
    if len(prompts) * body.n > MAX_CHOICES:
        raise ApiError(400, f"n times the number of prompts may be {MAX_CHOICES} at most", "prompt")
    return prompts


class Intake:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine, self._settings = engine, settings
        self._tools = ToolPrompter(engine.tokenizer)
        self._grammar = ReplyGrammar(engine, self._tools.convention)

    def chat(self, body: ChatBody) -> list[Choice]:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        functions = _callable(body)
        offered = [tool for tool in body.tools if tool.function in functions]
        messages, arguments = self._tools.prompt(body.messages, offered)
        if body.reasoning_effort:
            effort = body.reasoning_effort
            arguments |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        arguments |= body.chat_template_kwargs
        text = self._engine.tokenizer.render_chat(messages, arguments)
        self._check_length(text, "messages")
        own: dict[str, Any] = {"logprobs": (body.top_logprobs or 0) if body.logprobs else None}
        own["grammar"] = self._grammar.of(body, functions, text)
        names, thinking = {function.name for function in functions}, text.rstrip().endswith(THINK_OPEN)
        return [
            ChatChoice(self._engine, request, index, names, thinking, not body.parallel_tool_calls)
            for index, request in enumerate(self._requests(body, messages, own, arguments))
        ]

    def completion(self, body: CompletionBody) -> list[Choice]:
        if body.echo and body.logprobs is not None:
            raise ApiError(400, "a prompt's own logprobs are not computed; drop echo or logprobs", "echo")
        own = {"logprobs": body.logprobs, "json_schema": body.response_format.enforced()}
        own["max_tokens"] = self._settings.sampling.get(
            "max_tokens", max(_COMPLETION_TOKENS, body.min_tokens or 0)
        )
        choices: list[Choice] = []
        for prompt in prompts_of(body):
            self._check_length(prompt, "prompt")
            requests = self._requests(body, prompt, own, {})
            text = prompt if isinstance(prompt, str) else self._engine.tokenizer.decode(prompt)
            for request in requests:
                choices.append(TextChoice(self._engine, request, len(choices), text, body.echo))
        return choices

    def _requests(
        self, body: Body, prompt: Prompt, own: dict[str, Any], arguments: dict[str, Any]
    ) -> list[Request]:
        given = {**self._settings.sampling, **own}
        given |= body.model_dump(include=set(SamplingBody.model_fields), exclude_none=True)
        if body.max_completion_tokens:
            given["max_tokens"] = body.max_completion_tokens
        if body.stop is not None:
            given["stop"] = list(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop))
        if body.logit_bias is not None:
            given["logit_bias"] = {int(token): bias for token, bias in body.logit_bias.items()}
        sampling = sampling_from(self._engine.generation_config, given)
        seeds = [None if sampling.seed is None else sampling.seed + index for index in range(body.n)]

        drafting = {**self._settings.speculation, **body.speculation.model_dump(exclude_none=True)}
        if body.prediction:
            drafting["prediction"] = body.prediction.text()
            self._check_length(drafting["prediction"], "prediction")
        samplings = [replace(sampling, seed=seed) for seed in seeds]
        return self._engine.requests(prompt, samplings, Speculation(**drafting), arguments)

    def _check_length(self, text: Sequence[Any], param: str) -> None:
        """Tokenizing megabytes, only to refuse them, would hold up every other request."""
        context = self._engine.target.context_length
        if len(text) > MAX_CHARACTERS_A_TOKEN * context:
            message = f"{param}: far too long for a context of {context} tokens; shorten it"
            raise ApiError(400, message, param, "context_length_exceeded")


def _callable(body: ChatBody) -> list[Function]:
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if len({function.name for function in functions}) < len(functions):
        raise ApiError(400, "two tools have the same name", "tools")
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions and choice not in ("auto", "none"):
        raise ApiError(400, "tool_choice asks for a call, and tools has no such function", "tool_choice")
    return [] if choice == "none" else functions
