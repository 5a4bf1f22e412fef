import nbformat
import pytest
from bs4 import BeautifulSoup
from nbformat import v4

from fslkit import _files
from fslkit.runs.report.notebook_page import to_html


def page_of(*cells):
    cells = [v4.new_markdown_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    return BeautifulSoup(to_html(v4.new_notebook(cells=cells), "a <b> name"), "html.parser")


def showing(*bundles, **options):
    return v4.new_code_cell("price = '$a$'", outputs=[v4.new_output("display_data", b, **options) for b in bundles])


def test_every_equation_of_the_kit_is_typeset():
    notebooks = [nbformat.read(path, as_version=4) for path in _files.NOTEBOOKS.glob("*.ipynb")]
    page = page_of(*(cell.source for each in notebooks for cell in each.cells if cell.cell_type == "markdown"))
    assert page.select("math[display=block] mfrac") and not page.select(".latex")
    for code in page.select("code"):
        code.decompose()
    assert not {"$", "\\"} & set(page.main.text)


def test_equations_are_typeset_in_headings_tables_and_environments():
    page = page_of(
        r"# On $\alpha$",
        "| a |\n| - |\n| $x^2$ |",
        r"\begin{align}a &= b \\ c &< d\end{align}",
        r"$\text{<b>bold</b>}$",
    )
    assert page.select_one("h1 math mi").text == "α" and page.select("td msup")
    assert [row.text for row in page.select("mtr")] == ["a=b", "c<d"]
    assert page.select("mtext")[-1].text == "<b>bold</b>" and not page.select("b")


def test_what_cannot_be_converted_is_shown_as_typed():
    typed = [r"$\nosuch <b>x</b>$", r"$\frac{1$", "$x^$", r"$$\left( x$$", r"$$\begin{odd}a & b\end{odd}$$"]
    page = page_of(*typed, "![a lost picture](attachment:gone.png)")
    assert [code.text for code in page.select("code.latex")] == typed
    assert not page.select("math, b") and "a lost picture" in page.text


def test_code_outputs_and_marked_text_are_left_alone():
    outputs = showing({"text/plain": "$b$"}, {"text/html": "<p>$c$</p>"}, {"text/markdown": "$d$"})
    marked = [
        '<span class="tex2jax_ignore"><span>x</span> $e$</span> $z$',
        '<div class="tex2jax_ignore">\n\n$f$\n\n</div>',
    ]
    page = page_of(outputs, *marked, "`$g$`")
    assert [math.text for math in page.select("math")] == ["z"]
    assert all(f"${letter}$" in page.text for letter in "abcdefg")


def test_the_page_needs_no_network_and_keeps_its_pictures_and_videos():
    alt = 'A "5 < 6" & more'
    video = {"text/html": '<video src="data:video/mp4;base64,AAAA"></video>'}
    script = {"application/javascript": "require(['x'])", "text/plain": "a script"}
    page = page_of(
        showing({"image/png": "AAAA", "text/plain": alt}, video, script, metadata={"image/png": {"alt": alt}})
    )
    assert page.img["alt"] == alt and page.video["src"].endswith("AAAA") and "a script" in page.text
    assert not page.select("script, link") and "http:" not in str(page) and "https:" not in str(page)
    assert page.select_one("meta[http-equiv=Content-Security-Policy]")["content"].startswith("default-src data:")
    assert page.title.text == "a <b> name" and len(str(page)) < 20_000


@pytest.mark.parametrize(
    ("address", "target"),
    [
        ("other.ipynb", "../other/other.html"),
        ("./other.ipynb#Credits", "../other/other.html#Credits"),
        ("https://example.org/other.ipynb", "https://example.org/other.ipynb"),
    ],
)
def test_a_link_to_a_notebook_leads_to_its_page(address, target):
    assert page_of(f"[there]({address})").a["href"] == target


def test_a_link_to_the_docs_names_the_page():
    page = page_of("a [learner](../docs/moca.md#learners).")
    assert page.a is None and page.main.text.strip() == "a learner (in fslkit's docs/moca.md)."
