"""Answers that exist already, in a data file or in the stored history, and so cost no writing."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from foredraft.drafters.history_file import FILE_NAME, HistoryFile
from foredraft.engine import Engine
from foredraft.errors import InputError
from foredraft.jobs import answer_file
from foredraft.jobs.prompt_file import PromptRecord, read_entries
from foredraft.text.tokenizer import Tokenizer
from foredraft.text.turn_marks import turn_marks
from foredraft.training.draft.texts import LabelledText

_QUESTION_CHARACTERS, _ANSWER_CHARACTERS = 2000, 8000  # more than the draft model will read of either


class Exchange(NamedTuple):
    """An answer, and the message before it. That is empty where it is not known."""

    question: str
    answer: str

    def encode(self, engine: Engine) -> LabelledText:
        question = self.question[-_QUESTION_CHARACTERS:] or "\n"
        prompt = [{"role": "user", "content": question}] if engine.tokenizer.is_for_chat else question
        answer = engine.tokenizer.encode(self.answer[:_ANSWER_CHARACTERS])
        return LabelledText.given(engine.encode(prompt), answer)


def read_data(path: Path) -> tuple[list[PromptRecord], list[Exchange]]:
    """A data file's prompts that still need an answer, and its answers."""
    prompts, exchanges = list[PromptRecord](), list[Exchange]()
    for entry in read_entries(path):
        if isinstance(entry, PromptRecord):
            said = ["", *(_text_of(message) for message in entry.messages)]
            answers = [at for at, message in enumerate(entry.messages) if message["role"] == "assistant"]
            exchanges += [Exchange(said[at], said[at + 1]) for at in answers]
            prompts += [entry] * (entry.messages[-1]["role"] != "assistant")
        elif {"format_version", "key"} <= entry.columns.keys():
            exchanges.append(_stored_answer(entry.columns, path))
        else:
            raise InputError(entry.problem)
    return prompts, [exchange for exchange in exchanges if exchange.answer.strip()]


def _text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    parts = content if isinstance(content, list) else [{"text": content}]
    return "".join(part["text"] for part in parts if isinstance(part, dict) and type(part.get("text")) is str)


def _stored_answer(line: Mapping[str, Any], path: Path) -> Exchange:
    """A line that `generate --output` wrote. It has its prompt only if that run kept the columns."""
    if str(line["format_version"]) != str(answer_file.FORMAT_VERSION):
        raise InputError(f"{path} is in a format that this foredraft does not know; upgrade it")
    question = line["input"].get("prompt") if isinstance(line.get("input"), dict) else None
    return Exchange(*(text if isinstance(text, str) else "" for text in (question, line.get("text"))))


def read_history(cache_dir: Path, tokenizer: Tokenizer) -> Iterator[Exchange]:
    """The last turn of each request that was stored with this tokenizer."""
    if not (cache_dir / FILE_NAME).exists():
        return
    marks = turn_marks(tokenizer) if tokenizer.is_for_chat else None
    for _, tokens in HistoryFile(cache_dir, tokenizer.encode).load():
        question, answer = "", tokenizer.decode(tokens, special=True)
        if marks:
            question, _, answer = answer.rpartition(marks.to_assistant)
            if opening := marks.find_opening(question):
                question = question[opening.end() :]
            for mark in filter(str.strip, (marks.after_system, marks.to_user)):
                question = question.rpartition(mark)[2]
        if answer.strip():
            yield Exchange(question, answer)
