"""`foredraft chat`: a conversation in the terminal."""

import os
import re
import shlex
from collections.abc import Callable
from os.path import expanduser
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foredraft.chat.defaults import with_persona
from foredraft.cli import line_editor
from foredraft.cli.attachments import Attachment, check_length, question, read_image
from foredraft.cli.chat_settings import ChatSettings, first_word
from foredraft.cli.compare import Answered, compare_with_plain
from foredraft.cli.flags import (
    ChatFlags,
    ModelFlags,
    SamplingFlags,
    SpeculationFlags,
    suggest_distilling,
    warn_if_thinking_is_fixed,
)
from foredraft.cli.streaming import ReplyPrinter
from foredraft.cli.terminal import inert, notes, show_stats
from foredraft.errors import InputError
from foredraft.jobs.options import Defaults

if TYPE_CHECKING:
    from foredraft.engine import Engine

_COMMAND = re.compile(r"(/[\w?-]*)(?:\s+(.*))?", re.DOTALL)  # "/etc/hosts is what?" is a question
_HELP = '''\
/file PATH     Attach a text file to the next message
/image PATH    Attach a picture to the next message
/system TEXT   Set the system message. Alone, show it; with "", remove it.
/retry         Answer the last message again
/compare       Replay the last reply without drafts, and compare the text and the speed
/set           Change an option, such as /set temperature 0.7. Alone, list the forms.
/show          Show the model's info, or its parameters, system or template
/save PATH     Save this chat
/load PATH     Go on with a saved chat
/clear         Start again
/bye           Leave, as /exit and Ctrl-D do

Alt-Enter starts a new line, and so does Enter between """ and """.
Ctrl-C stops a reply or clears the line. Tab completes. To send a leading /, double it.'''


def chat(model: ModelFlags, sampling: SamplingFlags, speculation: SpeculationFlags, flags: ChatFlags) -> None:
    """Hold a conversation. Each turn prefills only what is new."""
    if Path("-") in (flags.file or ()):
        raise InputError("chat reads its messages from standard input; give --file a file, or use generate")
    given, drafting = sampling.given(), speculation.speculation()
    defaults = Defaults(given, vars(drafting), flags.template_arguments())
    files, images = flags.attachments()
    engine = model.load(history=True, drafts=model.wants_drafter(drafting))
    engine.tokenizer.require_template()
    if flags.think is not None:
        warn_if_thinking_is_fixed(engine)
    session = _Chat(engine, ChatSettings(engine, defaults, flags.profile), flags)
    session.files, session.images = files, images
    suggest_distilling(engine)
    notes.print("/help lists the commands, Ctrl-C stops a reply, and /bye or Ctrl-D leaves.", style="dim")

    take_paths = ("/file", "/image", "/save", "/load")
    for text in line_editor.messages([*session.commands, "/bye", "/exit"], take_paths):
        command = _COMMAND.fullmatch(text)
        try:
            if not command:
                session.ask(re.sub(r"\A/(?=/\w)", "", text))
            elif (name := command[1].lower()) in ("/bye", "/exit"):
                return
            elif name in session.commands:
                session.commands[name](command[2] or "")
            else:
                notes.print(f"{name[:40]} is not a command, and was not sent; /help lists them.")
        except KeyboardInterrupt:
            notes.print("Stopped.", style="dim")
        except (InputError, OSError) as error:
            if not line_editor.is_interactive():
                raise
            notes.print(f"error: {inert(str(error))}")


class _Chat:
    """A conversation in the terminal, and the commands that act on it."""

    def __init__(self, engine: "Engine", settings: ChatSettings, flags: ChatFlags) -> None:
        self._engine, self._settings, self._flags = engine, settings, flags
        self._system = with_persona(engine.checkpoint, [], flags.system, examples=False)
        self._examples = with_persona(engine.checkpoint, self._system)[len(self._system) :]
        self._turns: list[Any] = list(self._examples)
        self._first = 0  # the oldest of the turns that the model still sees
        self._unanswered: Any = None  # a question that was stopped before its reply began
        self._last: Answered | None = None  # the newest reply, if it was not stopped
        self.files: list[Attachment] = []  # for the next question, as are the images
        self.images: list[Any] = []
        self.commands: dict[str, Callable[[str], None]] = {
            **dict.fromkeys(("/help", "/?"), lambda _: notes.print(_HELP)),
            "/file": self._attach_file,
            "/image": self._attach_image,
            "/system": self._set_system,
            "/retry": self._retry,
            "/compare": self._compare,
            "/set": self._set,
            "/show": self._show,
            "/save": self._save,
            "/load": self._load,
            "/clear": self._clear,
        }

    def ask(self, text: str) -> None:
        files, images, self.files, self.images = self.files, self.images, [], []
        check_length(files, self._engine.target.context_length)
        self._answer(self._turns, question(text, files, images))

    def _answer(self, before: list[Any], asked: Any) -> None:
        """Answers `asked` after the turns `before`, which for a retry are fewer than the chat has."""
        turns, printer = [*before, asked], ReplyPrinter(self._flags.colour, reasoning_apart=True)
        first = self._oldest_that_fits(turns)
        prompt, settings = self._system + turns[first:], self._settings
        try:
            reply = printer.show(
                self._engine, prompt, settings.sampling, settings.speculation, settings.template_arguments
            )
        except KeyboardInterrupt:
            if before is not self._turns:
                return notes.print("The retry was stopped, so the earlier reply stays.", style="dim")
            if not printer.content:
                self._unanswered = asked
                return notes.print("Stopped before any reply; /retry asks again.", style="dim")
            self._last = None
            notes.print("Stopped. The reply so far stays in the chat; /retry replaces it.", style="dim")
        else:
            if reply.finish_reason == "length":
                notes.print("The reply was cut off at --max-tokens or the end of the context.", style="dim")
            if not settings.quiet:
                show_stats(reply.stats, settings.profile)
            self._last = Answered(
                prompt, settings.sampling, settings.speculation, settings.template_arguments, reply
            )
        reasoning = {"reasoning_content": printer.reasoning} if printer.reasoning else {}
        self._turns = [*turns, {"role": "assistant", "content": printer.content, **reasoning}]
        self._first, self._unanswered = first, None

    def _oldest_that_fits(self, turns: list[Any]) -> int:
        """The first turn to show the model. The system message and the newest question always stay."""
        from foredraft.chat.truncation import drop_old_turns, reply_room

        most, context = self._engine.target.context_length, self._settings.context
        longest = context - reply_room(context, self._settings.sampling.max_tokens)

        def length(shown: list[Any]) -> int:
            return len(self._engine.encode(self._system + shown, self._settings.template_arguments))

        kept = drop_old_turns(turns[self._first :], length, longest)
        if len(kept) == 1 and (alone := length(kept)) >= most:
            raise InputError(f"that message was not sent: its {alone} tokens exceed a context of {most}")
        if kept == turns[self._first :]:
            return self._first
        starts = [at for at in range(self._first, len(turns)) if turns[at]["role"] == "user"]
        dropped = len(starts) - sum(turn["role"] == "user" for turn in kept)
        if dropped:
            which = "turn is" if dropped == 1 else f"{dropped} turns are"
            notes.print(f"The chat has outgrown {context} tokens of context; its oldest {which} dropped.")
        return starts[dropped]

    def _retry(self, _: str) -> None:
        if self._unanswered:
            return self._answer(self._turns, self._unanswered)
        last = max((at for at, turn in enumerate(self._turns) if turn["role"] == "user"), default=None)
        if last is None:
            raise InputError("there is no message to answer again")
        if self._settings.sampling.temperature == 0 or self._settings.sampling.seed is not None:
            notes.print("For replies that vary, /set a temperature above 0 and no seed.", style="dim")
        self._answer(self._turns[:last], self._turns[last])

    def _compare(self, _: str) -> None:
        if self._last is None:
            raise InputError("there is no finished reply to compare")
        compare_with_plain(self._engine, self._last)

    def _set(self, argument: str) -> None:
        name, value = first_word(argument)
        if name == "system":
            return self._set_system(value)
        notes.print(inert(self._settings.set(name, value)), style="dim")

    def _show(self, argument: str) -> None:
        if argument.lower() == "system":
            return self._set_system("")
        notes.print(inert(self._settings.show(argument.lower())))

    def _attach_file(self, argument: str) -> None:
        file = Attachment.read(_path("/file", argument))
        check_length([file], self._engine.target.context_length)
        self.files.append(file)
        tokens = len(self._engine.tokenizer.encode(file.text))
        notes.print(f"{inert(file.name)} ({tokens:,} tokens) goes with your next message.", style="dim")

    def _attach_image(self, argument: str) -> None:
        if not self._engine.takes_images:
            raise InputError(f"{self._engine.setup.model} reads no images; use a vision-language model")
        self.images.append(read_image(path := _path("/image", argument)))
        notes.print(f"{inert(str(path))} goes with your next message.", style="dim")

    def _set_system(self, text: str) -> None:
        if text:
            text = re.sub(r'\A("""|")(.*)\1\Z', r"\2", text, flags=re.DOTALL).strip()
            self._system = [{"role": "system", "content": text}] if text else []
        shown = f"System message: {self._system[0]['content']}" if self._system else "No system message."
        notes.print(inert(shown), style="dim")

    def _save(self, argument: str) -> None:
        from foredraft.jobs.saved_chat import save_chat

        save_chat(path := _path("/save", argument), self._engine.setup.model, self._system + self._turns)
        notes.print(f"Saved {len(self._turns)} messages in {inert(str(path))}.", style="dim")

    def _load(self, argument: str) -> None:
        from foredraft.jobs.saved_chat import load_chat

        messages = load_chat(path := _path("/load", argument))
        self._system = [message for message in messages[:1] if message["role"] == "system"]
        self._turns, self._first, self._unanswered = messages[len(self._system) :], 0, None
        self._last = None
        notes.print(f"Loaded {len(self._turns)} messages from {inert(str(path))}.", style="dim")
        for turn in self._turns[-2:]:
            parts = turn["content"] if isinstance(turn["content"], list) else [{"text": turn["content"]}]
            text = " ".join(str(part.get("text", "[image]")) for part in parts)
            notes.print(inert(f"{turn['role']}: {'...' * (len(text) > 400)}{text[-400:]}"), style="dim")

    def _clear(self, _: str) -> None:
        self._turns, self._first, self._unanswered = list(self._examples), 0, None
        self._last = None
        self.files, self.images = self._flags.attachments()
        notes.print("The chat starts again.", style="dim")


def _path(command: str, argument: str) -> Path:
    """A path as it is typed, or as a terminal quotes or escapes one that is dragged in."""
    if not argument or argument == "-" or not argument.isprintable():
        raise InputError(f"{command} takes one file's path")
    try:
        # On Windows a backslash escapes nothing.
        words = [argument.strip('"')] if os.name == "nt" else shlex.split(argument)
    except ValueError:  # a lone apostrophe
        words = []
    return Path(expanduser(words[0] if len(words) == 1 and not Path(argument).exists() else argument))
