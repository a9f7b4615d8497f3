"""Reads a chat's messages: edited at a terminal, or a line each from a pipe."""

import io
import re
import sys
from collections.abc import Collection, Iterator
from typing import Any

from foredraft.cli.terminal import notes

QUOTES = '"""'


def is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def messages(commands: Collection[str], take_paths: Collection[str]) -> Iterator[str]:
    """Yields each message that is not empty, until the input ends."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        # With these escapes, the tokenizer names a bad character.
        sys.stdin.reconfigure(encoding=None if sys.stdin.isatty() else "utf-8", errors="surrogateescape")
    for text in _edited(commands, take_paths) if is_interactive() else sys.stdin:
        text = text.removeprefix("\ufeff").rstrip()
        # The first line of pasted code keeps its indentation.
        if text := text.lstrip("\n" if "\n" in text else None):
            yield text


def _edited(commands: Collection[str], take_paths: Collection[str]) -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.completion import DynamicCompleter, NestedCompleter, PathCompleter, WordCompleter
    from prompt_toolkit.filters import Condition
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
    from prompt_toolkit.keys import Keys
    from prompt_toolkit.layout.processors import TabsProcessor
    from prompt_toolkit.shortcuts import CompleteStyle

    keys = KeyBindings()

    def is_command(text: str) -> bool:
        return "".join(text.split()[:1]) in commands

    @keys.add("enter")
    def _(event: KeyPressEvent) -> None:
        text = event.current_buffer.text
        # Where a terminal does not mark a paste, its lines still arrive faster than anyone types.
        ahead = "".join(key.data for key in event.key_processor.input_queue if key.key != Keys.CPRResponse)
        pasting = ahead[:1] not in ("", "\x03", "\x04") and not is_command(text) and not is_command(ahead)
        if text.count(QUOTES) % 2 if text.startswith(QUOTES) else pasting and ahead.strip():
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def _(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("tab", filter=Condition(lambda: not re.fullmatch("/.*", session.default_buffer.text)))
    def _(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    names = WordCompleter(list(commands), sentence=True)
    paths = NestedCompleter(dict.fromkeys(take_paths, PathCompleter(expanduser=True)))
    session: Any = PromptSession(
        "> ",
        multiline=True,
        prompt_continuation=". ",
        key_bindings=keys,
        completer=DynamicCompleter(lambda: paths if " " in session.default_buffer.text else names),
        input_processors=[TabsProcessor(char1=" ", char2=" ")],
        complete_while_typing=False,
        reserve_space_for_menu=0,
        complete_style=CompleteStyle.READLINE_LIKE,
        enable_suspend=True,
    )
    while True:
        try:
            text = session.prompt().rstrip()
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                notes.print("/bye or Ctrl-D leaves.", style="dim")
            continue
        except EOFError:
            return
        quoted = text.startswith(QUOTES) and text.endswith(QUOTES) and len(text) >= 2 * len(QUOTES)
        yield text[len(QUOTES) : -len(QUOTES)] if quoted else text
