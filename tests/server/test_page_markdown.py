"""The HTML that the page is given for a reply."""

import re
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.server.page.markdown import render_blocks


class Drawn(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.text, self.tags, self.attributes = "", [], []
        self.feed("".join(block["html"] for block in render_blocks(text)))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    "text",
    [
        r"a \\ b \{c\} \, \! d",
        r"C:\Users\.config and \\server\share",
        "$$\n\\begin{pmatrix} a_1 & b_1 \\\\\n- c * d * e",  # unfinished
        r"$\unknown{a_1}*b*c$",
        "calls[0](), __init__ and snake_case_name, 2 * 3 * 4, $5 and $6, $A/$B",
        "&amp; &lt; <b>bold</b> <!-- note -->",
        "[note]: https://example.com",
        "a\n===",
        "| a | b |\n|---|---|\n| 1 | 2 | 3 |",
        ">" * 50 + " deep",
    ],
)
def test_text_that_is_not_drawn_stays_as_it_was_written(text):
    assert Drawn(text).text == text


@pytest.mark.parametrize(
    "marks", [("$", "$"), ("$$", "$$"), ("\\(", "\\)"), ("\\[", "\\]"), ("$$\n", "\n$$"), ("", "")]
)
def test_a_matrix_keeps_its_rows(marks):
    drawn = Drawn("So:\n" + r"\begin{bmatrix} 1 & 2 \\ 3 & 4 \end{bmatrix}".join(marks))
    assert (drawn.tags.count("mtr"), drawn.tags.count("mtd")) == (2, 4)


SCRAPS = [
    "\n",
    "\n\n",
    "```",
    "- ",
    "> ",
    "# ",
    "*",
    "_",
    "`",
    "|",
    "|-|",
    "$",
    "$$",
    "\\",
    "[",
    "](",
    ")",
    " ",
    '"',
    "}",
]
SCRAPS += ["q", "<img src=x>", "&lt;img&gt;", "\\text{", "\\href{javascript:x}{", "javascript:x", "http://x"]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(SCRAPS), max_size=14).map("".join))
def test_no_reply_makes_markup_of_its_own_or_loses_a_word(text):
    drawn = Drawn(text)
    assert "img" not in drawn.tags
    assert all(
        url.startswith("http://") or not url for name, url in drawn.attributes if name in ("href", "src")
    )
    assert (drawn.text + str(drawn.attributes)).count("q") >= text.count("q")


def test_a_formula_cannot_hold_html_or_a_link():
    drawn = Drawn(r"$\text{<img src=x>} \href{javascript:x}{y} \style{color:red}{z}$")
    assert "img" not in drawn.tags and not re.search("'(href|style)'", str(drawn.attributes))


@pytest.mark.parametrize("mark", ["$a ", "\\(", "\\[", "*a ", "[", "`a", "\\begin{a}", "$$\n", "|"])
def test_a_long_run_of_unclosed_marks_is_drawn(mark):
    assert render_blocks(mark * 1000)
