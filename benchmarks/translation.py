"""Tokens a round for draft models with a foreign vocabulary.

SmolLM2-1.7B's replies are recorded once and replayed, so the counts depend on no timing.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import tokenizers

from benchmarks.common import LARGE, PLAIN, SMALL, Options, Result
from benchmarks.replay import save_stand_in, tokens_a_round
from foredraft import Engine, Sampling, Speculation
from foredraft.checkpoints.checkpoint import Description
from foredraft.checkpoints.gguf.header import read_header
from foredraft.checkpoints.gguf.vocabulary import Vocabulary
from foredraft.jobs.prompt_file import read_prompts
from foredraft.text.tokenizer import Tokenizer

WAYS = {
    "a chain of 4, no n-grams": Speculation("fixed", ngram=False),
    "a tree of 4 by 2, with n-grams": Speculation("fixed", width=2),
}

Chats = list[tuple[Any, str]]  # messages, and the reply to them


def replay(pipeline: Any, settings: dict[str, Any], draft: str, chats: Chats) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        save_stand_in(Path(folder), pipeline, settings)
        tokenizer, replies = Tokenizer(Path(folder)), []
        for messages, reply in chats:
            prompt = tokenizer.encode(text := tokenizer.render_chat(messages, {}))
            replies.append((prompt, tokenizer.encode(text + reply)[len(prompt) :]))

        return {name: tokens_a_round(folder, draft, replies, way) for name, way in WAYS.items()}


def gpt2_for_smollm2(chats: Chats) -> Result:
    folder = Description(LARGE).source.folder
    pipeline = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text(encoding="utf-8"))
    return replay(pipeline, settings, "openai-community/gpt2", chats)


def smollm2_for_foreign(vocabulary: Path, template: Path, chats: Chats) -> Result:
    pipeline = Vocabulary(read_header(vocabulary, vocabulary.name)).pipeline()
    pipeline.add_special_tokens(
        ["<start_of_turn>", "<end_of_turn>", "[INST]", "[/INST]"]
    )  # Gemma's, Mistral's
    settings = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": template.read_text(encoding="utf-8"),
    }
    return replay(pipeline, settings, SMALL, chats)


def measure(options: Options) -> Result:
    assert options.foreign, "this section needs --foreign"
    prompts = [record.messages for record in read_prompts(options.prompts)]
    with Engine.load(LARGE, threads=options.threads) as engine:
        replies = engine.generate_batch(prompts, Sampling(0, max_tokens=128), PLAIN)
    chats = [(messages, reply.text) for messages, reply in zip(prompts, replies, strict=True)]
    return {
        "gpt2 for SmolLM2-1.7B": gpt2_for_smollm2(chats),
        "SmolLM2-135M for a foreign target": smollm2_for_foreign(*options.foreign, chats),
    }
