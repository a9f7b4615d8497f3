"""What a server is started with, and the limits that it keeps. docs/serving.md lists them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

MAX_BODY_BYTES = 8 << 20
MAX_BODY_NESTING = 48
MAX_BODY_SECONDS = 30
MAX_CHOICES = 16  # n, times the prompts of a completion
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
MAX_MESSAGES = 2048
MAX_TOOLS = 128
MAX_TOOL_CALLS = 16  # in a reply that a grammar holds to calls
MAX_LOGPROBS = 20
MAX_BIASES = 1024
MAX_CHARACTERS_A_TOKEN = 32  # a text with more for each token of the context is refused unread


@dataclass(frozen=True)
class Settings:
    name: str | None = None  # of the model, as clients see it
    api_key: str | None = field(default=None, repr=False)
    max_queue: int = 256  # choices that are running or waiting
    sampling: Mapping[str, Any] = field(default_factory=dict)  # defaults, by field
    speculation: Mapping[str, Any] = field(default_factory=dict)
