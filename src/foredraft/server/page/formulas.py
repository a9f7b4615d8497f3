"""Finds LaTeX formulas in Markdown, and writes them as MathML, which browsers draw by themselves."""

import re
from html import escape, unescape
from xml.etree.ElementTree import tostring

from latex2mathml.converter import convert_to_element
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

# The bounds keep a text full of unclosed marks linear. A longer formula is not drawn.
_FORMULA = re.compile(
    r"""\$\$ (?P<display>.{1,4000}?) \$\$
    | \\\[ (?P<bracketed>.{1,4000}?) \\\]
    | \\\( (?P<inline>.{1,500}?) \\\)
    | \$ (?P<dollars>[^\s$] (?:[^$\n]{0,500}[^\s$\\])?) \$ (?!\w)  # but not "$5 and $6", or "$A/$B"
    | (?P<environment>\\begin\{(\w{1,20}\*?)\} .{1,4000}? \\end\{\6\})""",
    re.DOTALL | re.VERBOSE,
)
_OPENING = re.compile(r"\$\$|\\\[|\\begin\{(\w{1,20}\*?)\}")
_UNSAFE_ATTRIBUTES = ("href", "style", "class", "id")


def inline_formula(state: StateInline, silent: bool) -> bool:
    if match := _FORMULA.match(state.src, state.pos, state.posMax):
        if not silent:
            state.push("formula", "", 0).content = match[0]
        state.pos = match.end()
    return bool(match)


def formula_block(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """A formula on lines of its own, in which a line that begins with "-" or ">" is no list or quote."""

    def text_of(line: int) -> str:
        return state.src[state.bMarks[line] + state.tShift[line] : state.eMarks[line]]

    if not (opening := _OPENING.match(text_of(first))):
        return False
    closing = f"\\end{{{opening[1]}}}" if opening[1] else "$$" if opening[0] == "$$" else "\\]"
    if closing in text_of(first)[opening.end() :]:
        return False  # the rule for inline formulas takes it
    last = first + 1
    while last < end and text_of(last) and (last == first + 1 or closing not in text_of(last - 1)):
        last += 1
    if not silent:
        token = state.push("formula", "", 0)
        token.content, token.map = "\n".join(map(text_of, range(first, last))), [first, last]
        state.line = last
    return True


def formula_html(source: str, is_block: bool) -> str:
    """A formula that is unfinished or not understood is shown as it was written."""
    tag, drawn = "p" if is_block else "span", _mathml(source.rstrip()) or escape(source)
    return f'<{tag} class="formula" title="{escape(source)}">{drawn}</{tag}>'


def _mathml(source: str) -> str | None:
    if not (match := _FORMULA.fullmatch(source)):
        return None
    latex = next(filter(None, match.groups()))
    try:
        math = convert_to_element(latex, display="inline" if match["inline"] or match["dollars"] else "block")
    except Exception:  # the library's errors have no common class
        return None
    for element in math.iter():
        element.text = unescape(element.text or "")  # it writes symbols as character references
        if element.text.startswith("\\") or (element.tag == "mi" and element.text == "&"):
            return None  # a command or an alignment that it does not know
        for name in _UNSAFE_ATTRIBUTES:
            element.attrib.pop(name, None)
    return tostring(math, "unicode")
