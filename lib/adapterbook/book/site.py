"""Finishing the HTML that Jupyter Book wrote, and checking its links."""

import base64
import hashlib
import html
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

from nbformat import NotebookNode

from adapterbook.book import stored

# Sphinx links a listing back to one module, which fails for names documented under another.
_BACK_LINK = r'<a class="viewcode-back".*?</a>\n?'
_DOWNLOAD = r'<li><a href="[./]*(_sources/[^"]+)".*?</li>'
#: What only Jupyter Book reads: front matter, a label, and the fence around a styled table.
_MYST = r"\A---\n.*?\n---\n+|^\([\w-]+\)=\n|^```\{div\}[^\n]*\n(.*?)^```\n"


def finish(folder: Path, notebooks: Iterable[NotebookNode], texts: Mapping[str, str]) -> None:
    """Give each figure its alt text, and make each Markdown download read as its page does.

    Args:
        folder: The HTML.
        notebooks: Their figures' plain text becomes the alt text, unless a cell gives its own.
        texts: The substitutions that the pages use.
    """
    alts = {}
    for data in (out.get("data", {}) for each in notebooks for out in stored.outputs(each)):
        if "image/png" in data:  # whose file is named by its hash
            name = hashlib.sha256(base64.b64decode(data["image/png"])).hexdigest()
            alts[name] = f'alt="{html.escape(data.get("text/plain", "A figure"))}"'

    for path in folder.glob("_sources/**/*.md"):
        text = re.sub(_MYST, r"\1", path.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)
        text = re.sub(r"\{\{ *(\w+) *\}\}", lambda found: texts.get(found[1], found[0]), text)
        path.write_text(text, "utf-8")
        if "```{eval-rst}" in text:  # the page is made from docstrings, which the file lacks
            path.unlink()

    def download(found: re.Match[str]) -> str:
        offered = (folder / unquote(found[1])).is_file()
        return found[0].replace('target="_blank"', "download") if offered else ""

    for path in _pages(folder):
        page = re.sub(_BACK_LINK, "", path.read_text("utf-8"))
        page = re.sub(_DOWNLOAD, download, page, flags=re.DOTALL)
        page = re.sub(r'alt="[./]*_images/(\w+)\.png"', lambda m: alts.get(m[1], m[0]), page)
        path.write_text(page, "utf-8")


def broken_links(folder: Path) -> list[str]:
    """List the links within the book that lead to no file, or to no anchor in their page."""
    pages = {path: path.read_text("utf-8") for path in _pages(folder)}
    anchors = {path: _values("id|name", page) for path, page in pages.items()}
    broken = []
    for path, page in pages.items():
        for link in sorted(_values("href|src", page)):
            url = urlsplit(link)
            if url.scheme or link.startswith("/"):
                continue
            target = Path(os.path.normpath(path.parent / unquote(url.path))) if url.path else path
            lost = url.fragment and target in pages and unquote(url.fragment) not in anchors[target]
            if lost or not target.exists():
                broken.append(f"{path.relative_to(folder)} links to {link}, which does not exist.")
    return broken


def _pages(folder: Path) -> list[Path]:
    """List the pages, without the theme's templates."""
    return sorted(set(folder.rglob("*.html")) - set(folder.glob("_static/**/*.html")))


def _values(attributes: str, page: str) -> set[str]:
    tags = " ".join(re.findall(r"<[a-z][^<>]*>", page))
    return set(map(html.unescape, re.findall(rf'\s(?:{attributes})="([^"]*)"', tags)))
