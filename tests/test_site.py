"""The built book, in a browser that may fetch nothing but the book, and the README's results."""

import json
import re
import runpy
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from adapterbook import book
from adapterbook.book.verdicts import collect
from toy_book import CHECKOUT

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
OFFLINE += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
PHONE = {"width": 375, "height": 740}
#: The alt text of each image, and its width as a share of the one that it was drawn for.
FIGURES = "all => all.map(i => [i.alt, i.width / (parseFloat(i.style.width) || i.naturalWidth)])"


class Files(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def address(tmp_path, monkeypatch):
    """Build a copy of the book, and serve it."""
    book.init(tmp_path)
    monkeypatch.chdir(tmp_path)
    folder = book.build().parent
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=folder)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome on PATH")
def test_a_reader_finds_a_verdict_its_chapter_and_a_word(address):
    lost = []

    def only_the_book(request):
        if not request.url.startswith((address, "data:", "blob:")):
            lost.append(request.url)

    expect.set_options(timeout=60_000)
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=BROWSER, args=OFFLINE).new_page()
        page.on("request", only_the_book)
        page.on("response", lambda response: response.status >= 400 and lost.append(response.url))
        claims, text = collect(), page.locator("article.bd-article")

        page.goto(f"{address}/book/index.html")
        expect(text.locator(".methods tbody tr")).to_have_count(5)
        text.get_by_role("link", name=f"{len(claims)} claims").click()
        expect(text.locator(".verdict")).to_have_text([claim["verdict"] for claim in claims])

        text.locator("a[href*='coto/method.html#']").first.click()
        expect(text.locator(".decides:target")).to_be_visible()
        expect(text.locator("mjx-container").first).to_be_visible()
        expect(text.locator("mjx-merror")).to_have_count(0)
        assert text.locator(".cell_output img").first.evaluate("image => image.naturalWidth")

        page.keyboard.press("Control+k")
        page.keyboard.type("Shapley")
        page.keyboard.press("Enter")
        expect(page.locator("#search-results a[href*='coto/inside.html']").first).to_be_visible()

        page.goto(f"{address}/search.html?q=ab.next_task")
        found = page.locator("#search-results li > a").first
        expect(found).to_have_attribute("href", "book/api.html#adapterbook.next_task")

        page.goto(f"{address}/book/rerunning.html")
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        (block := text.locator(".highlight-console").first).hover()
        block.locator(".copybtn").click()
        commands = [
            line.removeprefix("$ ") for line in block.locator("pre").inner_text().split("\n")
        ]
        assert page.evaluate("navigator.clipboard.readText()") == "\n".join(commands).strip()

        page.set_viewport_size(PHONE)
        for name in ("book/index", *re.findall(r"file: (\S+)", Path("_toc.yml").read_text())):
            page.goto(f"{address}/{name}.html")
            assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"], name
            for frame in text.locator(".plot.whole").element_handles():
                assert " panels." not in frame.query_selector("img").get_attribute("alt"), name
                frame.dispatch_event("click")
            for alt, width in text.locator("img").evaluate_all(FIGURES):
                assert not re.search(r"_images/|<Figure size", alt), name
                assert width >= 0.7, f"{name} shrinks a figure too far to be read"
    assert lost == []


def test_the_readme_shows_the_present_results(monkeypatch):
    monkeypatch.chdir(CHECKOUT)
    script = runpy.run_path(".github/verdicts.py")
    with Image.open(script["PICTURE"]) as picture:
        written = Path("README.md").read_text("utf-8"), json.loads(picture.info["Description"])
    assert written == script["results"](), "Run `python .github/verdicts.py`."
