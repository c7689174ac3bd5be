"""What the build does to the HTML after Jupyter Book."""

import base64
import hashlib

import nbformat
import pytest

from adapterbook.book import site


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")


@pytest.mark.parametrize(
    ("tag", "broken"),
    [
        ('<a href="../b/two%20words.html?q=1&amp;r=2#there">', False),
        ('<a href="#here">', False),
        ('<a href="#">', False),
        ('<a href="mailto:someone">', False),
        ('<code>href="quoted.html"</code>', False),
        ('<a href="#there">', True),
        ('<a class="x"\n href="../b/two%20words.html#here">', True),
        ('<a href="two%20words.html">', True),
        ('<img src="lost.png" />', True),
    ],
)
def test_a_link_needs_its_file_and_its_anchor(tmp_path, tag, broken):
    write(tmp_path, {"a/one.html": f'<p id="here">{tag}', "b/two words.html": '<p id="there">'})
    assert len(site.broken_links(tmp_path)) == broken


def test_a_figure_takes_its_plain_text_as_alt_text_unless_it_has_its_own(tmp_path):
    data = {"image/png": base64.b64encode(b"dots").decode(), "text/plain": 'Chance of "Spain"'}
    cell = nbformat.v4.new_code_cell(outputs=[nbformat.v4.new_output("display_data", data)])
    file = f"../_images/{hashlib.sha256(b'dots').hexdigest()}.png"
    write(tmp_path, {"page.html": f'<img alt="{file}" src="{file}"><img alt="Mine" src="{file}">'})
    site.finish(tmp_path, [nbformat.v4.new_notebook(cells=[cell])], {})
    assert (tmp_path / "page.html").read_text() == (
        f'<img alt="Chance of &quot;Spain&quot;" src="{file}"><img alt="Mine" src="{file}">'
    )


def test_a_download_has_the_pages_words_or_is_not_offered(tmp_path):
    button = '<li><a href="_sources/{}.md" target="_blank"\n>.md</a>\n</li>'.format
    claims = "---\nwide: true\n---\n\n(label)=\n# {{ n }}\n\n```{div} a\n{{ t }}\n```\n\n---\nEnd\n"
    sources = {"_sources/claims.md": claims, "_sources/api.md": "```{eval-rst}\n```\n"}
    write(tmp_path, {"page.html": button("api") + button("claims"), **sources})
    site.finish(tmp_path, [], {"n": "Two", "t": r"| \* |"})
    assert (tmp_path / "_sources/claims.md").read_text() == "# Two\n\n| \\* |\n\n---\nEnd\n"
    page = (tmp_path / "page.html").read_text()
    assert page == '<li><a href="_sources/claims.md" download\n>.md</a>\n</li>'
