import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from foredraft.checkpoints.files import decode_text
from foredraft.cli.flags import ChatFlags, ModelFlags, SamplingFlags, SpeculationFlags, checkpoint_defaults
from foredraft.cli.terminal import show_stats, show_stream
from foredraft.engine import Prompt
from foredraft.errors import InputError


def generate(
    model: ModelFlags,
    sampling: SamplingFlags,
    speculation: SpeculationFlags,
    chat: ChatFlags,
    prompt: Annotated[str | None, typer.Argument(help="Default: standard input.", show_default=False)] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole reply as JSON.")] = False,
) -> None:
    """Answer one prompt."""
    if prompt == "-" or (prompt is None and not sys.stdin.isatty()):
        prompt = decode_text(sys.stdin.buffer.read(), "standard input").removesuffix("\n")
    if not prompt:
        raise InputError("the prompt is empty; give it as an argument or on standard input")
    needs_template = chat.system is not None or chat.image
    if raw and needs_template:
        raise InputError("--system and --image need the chat template; drop them or --raw")
    drafting, arguments = speculation.speculation(), chat.template_arguments()
    sampling.sampling({})  # a bad flag fails before the model loads
    engine = model.load()

    asked: Prompt = prompt
    if not raw and (engine.tokenizer.has_chat_template or needs_template):
        asked = [*chat.opening(), chat.question(prompt)]
    options = sampling.sampling(checkpoint_defaults(engine.generation_config))
    if as_json:
        reply = engine.generate(asked, options, drafting, chat_template_kwargs=arguments)
        logprobs = [asdict(entry) for entry in reply.logprobs] if reply.logprobs else None
        extras = {"from_draft": reply.from_draft, "logprobs": logprobs, "stats": reply.stats.to_dict()}
        print(json.dumps(vars(reply) | extras))
    else:
        reply = show_stream(
            engine.stream(asked, options, drafting, chat_template_kwargs=arguments), chat.colour
        )
    show_stats(reply.stats, chat.profile)
