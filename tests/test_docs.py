import re
import runpy

import pytest
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    page.name: re.findall(r"```python\n((?:from|import) .*?)```", page.read_text("utf-8"), re.DOTALL)
    for page in PAGES
}


@pytest.mark.parametrize(
    ("page", "size"),
    [
        *((name, "135M") for name, examples in EXAMPLES.items() if examples),
        pytest.param("README.md", "1.7B", marks=pytest.mark.slow),
    ],
)
def test_examples_run(page, size):
    """Only the slow run downloads the largest model."""
    for example in EXAMPLES[page]:
        names = {}
        exec(example.replace("SmolLM2-1.7B", f"SmolLM2-{size}"), names)
        assert names["reply"].text


def test_the_example_drafter():
    names = runpy.run_path(ROOT / "examples/alphabet_drafter.py")
    assert names["reply"].token_ids == names["plain"].token_ids
    assert names["reply"].stats.accepted_by["alphabet"] > 5


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w/.-]+)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        assert (page.parent / file).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / file).read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
