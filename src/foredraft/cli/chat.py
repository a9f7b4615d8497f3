import contextlib
import importlib
import io
import sys
from collections.abc import Iterator

from foredraft.cli.flags import ChatFlags, ModelFlags, SamplingFlags, SpeculationFlags, checkpoint_defaults
from foredraft.cli.terminal import notes, show_stats, show_stream
from foredraft.errors import InputError


def chat(model: ModelFlags, sampling: SamplingFlags, speculation: SpeculationFlags, flags: ChatFlags) -> None:
    """Hold a conversation. Each turn reads only what is new."""
    drafting, arguments = speculation.speculation(), flags.template_arguments()
    sampling.sampling({})  # a bad flag fails before the model loads
    engine = model.load()
    if not engine.tokenizer.has_chat_template:
        raise InputError(f"{engine.setup.model} has no chat template; use `foredraft generate`")
    options = sampling.sampling(checkpoint_defaults(engine.generation_config))
    notes.print("/clear starts again, Ctrl-C stops a reply, and /exit or Ctrl-D leaves.", style="dim")

    messages = flags.opening()
    for line in _lines():
        if line == "/exit":
            return
        if line == "/clear":
            messages = flags.opening()
            continue
        asked = [*messages, flags.question(line, first=len(messages) < 2)]
        try:
            chunks = engine.stream(asked, options, drafting, chat_template_kwargs=arguments)
            with contextlib.closing(chunks):
                reply = show_stream(chunks, flags.colour)
        except KeyboardInterrupt:
            notes.print("Stopped; that turn is forgotten.", style="dim")
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            notes.print(f"error: {error}")
        else:
            messages = [*asked, {"role": "assistant", "content": reply.text}]
            show_stats(reply.stats, flags.profile)


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives input() editing and history
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # the tokenizer then names the bad character
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if interactive else "").removeprefix("\ufeff").strip():
                yield line
