"""The corpus that a draft model learns: the target's replies, with its likeliest tokens at each place."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from foredraft.decoding.reply import Reply
from foredraft.training.shards import read_array

CHOICES = 16  # tokens that are kept for each place in a reply
BYTES_A_TOKEN = 8 * CHOICES + 64  # on disk, with a generous share of the prompt


@dataclass(frozen=True)
class LabelledText:
    """A prompt and its reply, in one model's tokens."""

    prompt: list[int]
    choices: NDArray[np.int32]  # [reply, CHOICES]: the reply's own token, and then its rivals
    logprobs: NDArray[np.float32]  # the target's, for those. It is -inf where there is no rival.

    @property
    def reply(self) -> list[int]:
        return [int(token) for token in self.choices[:, 0]]

    @property
    def likeliest(self) -> NDArray[np.int32]:
        """What greedy decoding would choose at each place, which a sampled reply may not have."""
        return np.take_along_axis(self.choices, self.logprobs.argmax(1)[:, None], 1)[:, 0]

    def __len__(self) -> int:
        return len(self.prompt) + len(self.choices)

    @classmethod
    def given(cls, prompt: list[int], reply: Sequence[int]) -> "LabelledText":
        """A text that the target has not scored, so that each token is its place's only label."""
        choices = np.zeros((len(reply), CHOICES), np.int32)
        logprobs = np.full(choices.shape, -np.inf, np.float32)
        choices[:, 0], logprobs[:, 0] = reply, 0
        return cls(prompt, choices, logprobs)

    @classmethod
    def written(cls, prompt: list[int], reply: Reply) -> "LabelledText":
        text = cls.given(prompt, reply.token_ids)
        for place, (token, scored) in enumerate(zip(reply.token_ids, reply.logprobs or (), strict=True)):
            labels = list(({token: scored.logprob} | scored.top).items())[:CHOICES]
            text.choices[place, : len(labels)], text.logprobs[place, : len(labels)] = zip(
                *labels, strict=True
            )
        return text


def make_shard(texts: Sequence[LabelledText], seconds: float) -> bytes:
    """A safetensors file of texts. `seconds` is the run's time so far."""
    arrays = {
        "prompts": np.array([token for text in texts for token in text.prompt], np.int32),
        "choices": np.concatenate([text.choices for text in texts]),
        "logprobs": np.concatenate([text.logprobs for text in texts]),
        "lengths": np.array([(len(text.prompt), len(text.choices)) for text in texts]),
        "seconds": np.array([seconds]),
    }
    return bytes(safetensors.numpy.save(arrays))


def read_shard(path: Path) -> Iterator[LabelledText]:
    prompt_ends, reply_ends = read_array(path, "lengths").cumsum(0)[:-1].T
    prompts = [part.tolist() for part in np.split(read_array(path, "prompts"), prompt_ends)]
    labels = (np.split(read_array(path, name), reply_ends) for name in ("choices", "logprobs"))
    return map(LabelledText, prompts, *labels)
