"""The chat page, in Chromium, with a scripted model."""

import re
import shutil
from contextlib import contextmanager
from html.parser import HTMLParser

import pytest
import scripted
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect, sync_playwright
from scripted import say
from serving import Server, wait_until

from precast.runtime.server.page.markdown import TAGS, render

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
OFFLINE = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"),
    *("--no-first-run", "--disable-gpu", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
KEY = "sésame"
# A reply waits after each "~", until a file is made. Scripted replies are otherwise too quick to see or to stop.
PAUSING = """
import os, time
from precast.runtime.core.scheduler import Scheduler
def make_step(self, chunks, real=Scheduler.make_step):
    while any(x.request.tokens[-1] == ord("~") for x in chunks) and not os.path.exists({go!r}):
        time.sleep(0.01)
    return real(self, chunks)
Scheduler.make_step = make_step
"""
PIECES = ["\n", "\n\n", "a", " ", "    ", "- ", "1. ", "2", "> ", "# ", "```", "`", "*", "---", "===", "|a|\n|-:|\n"]
HOSTILE = ["<script>", "<img src=x onerror=a>", "![", "[", "](", ")", '"', "javascript:a", "/x", "<", ">", "http://a"]


class Elements(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.found = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))


def whole(text):
    parts = render(text)
    return parts["settled"] + parts["rest"]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(PIECES + HOSTILE * 2), max_size=25))
def test_no_text_becomes_an_element_that_runs_or_fetches(pieces):
    for tag, attributes in Elements(whole("".join(pieces))).found:
        assert tag in TAGS and {*attributes} <= {"href", "target", "rel", "start", "align"}
        assert attributes.get("href", "http:").startswith("http:")


@settings(max_examples=100)
@given(st.lists(st.sampled_from(PIECES), min_size=10, max_size=30))
def test_a_stream_that_sends_only_its_unsettled_lines_shows_what_the_whole_text_would(pieces):
    text, settled, lines = "", "", 0
    for piece in pieces:
        text += piece
        parts = render("\n".join(text.split("\n")[lines:]))
        settled, lines = settled + parts["settled"], lines + parts["lines"]
    assert settled + parts["rest"] == whole(text)


@pytest.fixture(scope="module")
def go(tmp_path_factory):
    return tmp_path_factory.mktemp("page") / "go"


@pytest.fixture(scope="module")
def site(agent_plan, tiny_plan, go):
    command = (*scripted.COMMAND[:2], PAUSING.format(go=str(go)) + scripted.COMMAND[2])
    flags = ["--served-model-name", "agent", "--served-model-name", "<b>short", "--api-key", KEY]
    with Server(agent_plan, tiny_plan(), *flags, command=command) as server:
        yield server


@pytest.fixture(scope="module")
def visit(site):
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH")
    address = site.url.removesuffix("v1")
    expect.set_options(timeout=60_000)

    @contextmanager
    def open_page(**device):
        """Yield the page with its key entered, and the chat requests that it sends."""
        with browser.new_context(**device) as context:
            page, requests, problems = context.new_page(), [], []
            page.set_default_timeout(60_000)
            page.on("request", lambda request: requests.append(request))
            page.on("pageerror", lambda error: problems.append(error))
            page.on("console", lambda line: "Failed to load resource" in line.text or problems.append(line.text))
            assert "default-src 'none'" in page.goto(address).headers["content-security-policy"]
            for key, problem in (("wrong", "needs an API key"), (KEY, "key is wrong")):
                expect(page.locator("#key-problem")).to_contain_text(problem)
                expect(page.get_by_label("API key")).to_be_focused()
                page.keyboard.press("Control+a")
                page.keyboard.insert_text(key)
                page.keyboard.press("Enter")
            expect(page.get_by_label("Model").locator("option")).to_have_text(["agent", "<b>short"])
            yield page, lambda: [x.post_data_json for x in requests if x.url.endswith("/chat/completions")]
            assert not problems
            assert all(re.fullmatch(rf"{address}(page/.*|v1/.*)?", request.url) for request in requests)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        yield open_page
        browser.close()


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def finished(page, turns):
    expect(page.locator("article[aria-busy=false]")).to_have_count(turns)
    return page.locator("article").last


def test_a_chat_by_keyboard_streams_stops_retries_and_survives_a_reload(visit, site, go):
    with visit() as (page, sent):
        page.get_by_label("Settings", exact=True).first.press("Enter")
        for typed in ("Be brief.", "0.5"):
            page.keyboard.insert_text(typed)
            page.keyboard.press("Tab")
        page.keyboard.press("Escape")

        send(page, first := say("<think>\nHm <i>.\n</think>\n\n# Hi\n\n**one**~ two\n\n|a|\n|-:|\n|1|"))
        expect(page.locator(".answer strong")).to_have_text("one")
        expect(page.get_by_text("Hm <i>.")).to_be_hidden()
        page.get_by_text("Reasoning").press("Enter")
        expect(page.get_by_text("Hm <i>.")).to_be_visible()
        page.keyboard.press("Escape")
        expect(finished(page, 1).locator(".stats")).to_contain_text("Stopped")
        wait_until(lambda: site.metric("requests_finished_total"))
        assert "two" not in page.locator(".answer").inner_text()

        go.touch()
        page.get_by_role("button", name="Retry").press("Enter")
        expect(page.locator(".answer td")).to_have_css("text-align", re.compile("right"))
        expect(finished(page, 1).locator(".stats")).to_have_text(re.compile(r"^[\d.]+\stokens/s · \d+\stokens"))
        expect(page.get_by_label("Message")).to_be_focused()
        assert sent()[0] == sent()[1] and sent()[0]["temperature"] == 0.5 and "top_p" not in sent()[0]

        page.reload()
        expect(page.locator(".answer h1")).to_have_text("Hi")
        page.keyboard.insert_text("a")
        page.keyboard.press("Shift+Enter")
        page.keyboard.insert_text(say("~"))
        go.unlink()
        page.keyboard.press("Enter")
        expect(page.locator(".answer").last).to_have_text("~")
        page.reload()  # in the middle of a reply
        go.touch()
        expect(finished(page, 2).locator(".answer")).to_have_text("~")
        said = ["Be brief.", first, "# Hi\n\n**one**~ two\n\n|a|\n|-:|\n|1|", f"a\n{say('~')}"]
        assert [message["content"] for message in sent()[2]["messages"]] == said
        assert "/page/markdown 200" not in site.log


def test_on_a_phone_a_reply_is_never_html_and_an_error_spoils_one_turn(visit, site):
    image = f"{site.url.removesuffix('v1')}fetched.png"
    hostile = f'<img src={image} onerror="document.title=1"> ![cat]({image}) [b](javascript:1)\n\n```\n{"w" * 80}\n```'
    with visit(viewport={"width": 360, "height": 640}, is_mobile=True, has_touch=True) as (page, sent):

        def tap_send(text):
            page.get_by_label("Message").fill(text)
            page.get_by_label("Send").tap()

        tap_send(say(hostile))
        expect(finished(page, 1).locator("pre")).to_have_text("w" * 80)
        expect(page.locator(".answer")).to_contain_text("<img src=")
        expect(page.locator(".answer a")).to_have_attribute("href", image)
        assert not page.locator("#turns img").count() and page.title() == "Precast" and "fetched" not in site.log
        assert page.locator("html, #scroller").evaluate_all("all => all.map(x => x.scrollWidth)") == [360, 360]

        page.get_by_role("button", name="Chats").tap()
        page.get_by_role("button", name="New chat").tap()
        page.get_by_label("Model").select_option("<b>short")
        tap_send("<u>long</u>" * 100)
        expect(finished(page, 1).locator(".error")).to_contain_text("prompt is too long")
        tap_send(say("Fine."))
        expect(finished(page, 2).locator(".answer")).to_have_text("Fine.")
        assert (sent()[-1]["model"], len(sent()[-1]["messages"])) == ("<b>short", 1)
        assert not page.locator("b, u").count()

        page.get_by_role("button", name="Chats").tap()
        page.on("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Delete “<u>long").tap()
        page.locator("#chats a").tap()
        expect(finished(page, 1).locator("pre")).to_be_visible()
        expect(page.get_by_label("Model")).to_have_value("agent")


def test_only_the_pages_files_need_no_key(site):
    paths = ("/", "/page/main.js", "/page/routes.py", "/page/../v1/models", "/v1/models")
    assert [site.send(path).getresponse().status for path in paths] == [200, 200, 404, 404, 401]
    assert site.call("/page/markdown", {"text": "a"})[0] == 401
