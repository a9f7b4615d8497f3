"""The page at /, in headless Chromium."""

import pytest
from playwright.sync_api import expect, sync_playwright
from serving import KEY, in_a_thread
from support import SMALL, need_program, real_engine

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b>'


@pytest.fixture(scope="module")
def page():
    chromium = need_program("chromium", "Debian's chromium")
    with (
        in_a_thread(real_engine(SMALL, SMALL), speculation={"policy": "fixed"}) as server,
        sync_playwright() as driver,
    ):
        page = driver.chromium.launch(executable_path=chromium, args=QUIET).new_page()
        elsewhere = []
        page.on(
            "request",
            lambda asked: asked.url.startswith((server.url, "data:")) or elsewhere.append(asked.url),
        )
        page.on("pageerror", elsewhere.append)
        page.goto(server.url)
        expect.set_options(timeout=60_000)
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill(KEY)
        page.get_by_label("API key").blur()
        expect(page.locator("#model")).to_contain_text(SMALL)
        yield page
        assert not elsewhere


def send(page, text, tokens):
    page.get_by_role("button", name="New chat").click()
    page.get_by_label("Most tokens").fill(str(tokens))
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_a_reply_is_coloured_replayed_and_stays_text(page):
    send(page, f"Repeat this exactly: {MARKUP}", 30)
    page.get_by_role("button", name="Replay without drafts").click()
    expect(page.locator(".verdict")).to_contain_text("The same text. Drafts ran at")
    drafted, plain = page.locator(".reply").all()
    assert "<b>" in drafted.inner_text() == plain.inner_text()
    assert MARKUP in page.locator(".question").inner_text()
    assert page.locator("#log img, #log b").count() == 0 and page.title() == "foredraft"
    coloured = drafted.locator("[data-by]")
    assert coloured.first.evaluate("span => getComputedStyle(span).backgroundColor") != "rgba(0, 0, 0, 0)"
    expect(page.locator(".figures").first).to_contain_text(f" a second · {coloured.count()} of ")
    assert plain.locator("[data-by]").count() == 0


def test_stopping_and_a_refusal_give_the_question_back(page):
    send(page, "Write a very long story.", 2000)
    expect(page.locator(".figures")).to_contain_text("a second")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_label("Message")).to_have_value("Write a very long story.")
    send(page, "word " * 9000, 5)
    expect(page.get_by_role("alert")).to_contain_text("no room for a reply")
