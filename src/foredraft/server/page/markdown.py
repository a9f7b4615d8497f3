"""Turns the Markdown that models write into HTML for the page. HTML in it stays text."""

import re
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any, TypedDict

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from foredraft.server.page.formulas import formula_block, formula_html, inline_formula

MAX_CHARACTERS = 200_000  # a longer text is shown as it is
# Markdown would take a backslash before any punctuation for an escape, `__init__` for bold type, and
# `calls[0]()` for a link.
_LITERAL = re.compile(r"\\[^`*_|#$\n]|\\$|__\w{1,40}__|\[(?=.{0,300}?\]\(\s*\))", re.MULTILINE)
_LETTER = re.compile(r"[^\W\d_]")


class Block(TypedDict):
    line: int  # on which it begins, from 0
    html: str


def render_blocks(text: str) -> list[Block]:
    """One element for each top-level block, so that the page can redraw only the last ones."""
    if len(text) > MAX_CHARACTERS:
        return [Block(line=0, html=_as_written(text))]
    lines, blocks = re.split(r"\r\n?|\n", text), []
    for tokens in _top_level(_PARSER.parse(text)):
        first, last = tokens[0].map or (0, 0)
        source = "\n".join(lines[first:last])
        # Markdown drops a row's extra cells, and whatever is nested too deeply.
        kept = "".join(token.content + token.info for token in tokens)
        lossy = len(_LETTER.findall(kept)) < len(_LETTER.findall(source)) or _drops_cells(tokens, source)
        blocks.append(Block(line=first, html=_as_written(source) if lossy else _html(tokens)))
    return blocks


def _top_level(tokens: Sequence[Token]) -> Iterator[Sequence[Token]]:
    start = 0
    for end, token in enumerate(tokens, 1):
        if token.level == 0 and token.nesting <= 0:
            yield tokens[start:end]
            start = end


def _drops_cells(tokens: Sequence[Token], source: str) -> bool:
    if tokens[0].type != "table_open":
        return False
    header, *rows = (row.replace("\\|", "").strip(" |").count("|") for row in source.split("\n"))
    return max(rows) > max(header, rows[0])


def _html(tokens: Sequence[Token]) -> str:
    for token in tokens:
        token.hidden = False  # a tight list's items are paragraphs too
        if token.type.startswith("heading"):  # the page's own title is the h1
            token.tag = f"h{min(int(token.tag[1]) + 1, 6)}"
        if style := token.attrs.pop("style", None):  # the page's security policy forbids inline styles
            token.attrs["align"] = str(style).removeprefix("text-align:")
        for link in (child for child in token.children or () if child.type == "link_open"):
            link.attrs |= {"title": link.attrs["href"], "target": "_blank", "rel": "noopener noreferrer"}
    return str(_PARSER.renderer.render(tokens, _PARSER.options, {})).strip()


def _as_written(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _literal(state: StateInline, silent: bool) -> bool:
    if match := _LITERAL.match(state.src, state.pos, state.posMax):
        state.pending += "" if silent else match[0]
        state.pos = match.end()
    return bool(match)


def _render_formula(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    return formula_html(tokens[index].content, tokens[index].block)


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://"))


_PARSER = _Parser("commonmark", {"html": False}).enable(["table", "strikethrough"])
# Each of these would hide or restyle text that a model means as it stands.
_PARSER.disable(["code", "entity", "image", "lheading", "reference"])
_PARSER.block.ruler.before("fence", "formula", formula_block, {"alt": ["paragraph"]})
_PARSER.inline.ruler.before("escape", "formula", inline_formula)
_PARSER.inline.ruler.before("escape", "literal", _literal)
_PARSER.add_render_rule("formula", _render_formula)
