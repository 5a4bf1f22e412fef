"""A notebook as one HTML page that needs no network, with its equations typeset."""

from html.parser import HTMLParser
from pathlib import Path, PurePosixPath

import nbformat
from nbconvert import HTMLExporter
from nbconvert.filters.markdown_mistune import InvalidNotebook, IPythonRenderer, MarkdownWithMath

from fslkit.runs.report import mathml

TEMPLATE = Path(__file__).with_name("notebook.html")
# In order of preference. Widgets and JavaScript need libraries from a network, so their plain form is shown.
OUTPUT_TYPES = ["text/html", "text/markdown", "image/svg+xml", "image/png", "image/jpeg", "text/plain", "text/latex"]
PLAIN_CLASSES = {"tex2jax_ignore", "mathjax_ignore"}
PLAIN_TAGS = {"code", "pre"}


def to_html(notebook: nbformat.NotebookNode, name: str) -> str:
    """The page of a notebook, to be saved as DIR/NAME/NAME.html."""
    exporter = HTMLExporter(
        template_name="classic",
        raw_template=TEMPLATE.read_text(encoding="utf-8"),
        filters={"markdown_cell": _markdown_cell},
        exclude_input_prompt=True,
        exclude_output_prompt=True,
    )
    exporter.config.NbConvertBase.display_data_priority = OUTPUT_TYPES
    page, _ = exporter.from_notebook_node(notebook, {"metadata": {"name": name}})
    return page


def _markdown_cell(cell: nbformat.NotebookNode) -> str:
    return MarkdownWithMath(renderer=_Renderer(cell.get("attachments", {}))).render(cell.source)


class _PlainText(HTMLParser):
    """Follows a cell's HTML tags, to tell where Jupyter would typeset nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.open_tags: list[str] = []  # the tag that began the plain text, once for each level of nesting

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        classes = (dict(attrs).get("class") or "").split()
        begins = not self.open_tags and (tag in PLAIN_TAGS or PLAIN_CLASSES.intersection(classes))
        if begins or tag in self.open_tags:
            self.open_tags.append(tag)

    def handle_endtag(self, tag: str) -> None:
        if tag in self.open_tags:
            self.open_tags.pop()


class _Renderer(IPythonRenderer):
    """nbconvert's Markdown, with MathML for equations, and with links that work from a run's folder."""

    def __init__(self, attachments: dict[str, dict[str, str]]):
        super().__init__(escape=False, attachments=attachments, exclude_anchor_links=True)
        self._plain = _PlainText()

    def inline_html(self, html: str) -> str:
        self._plain.feed(html)
        return super().inline_html(html)

    def block_html(self, html: str) -> str:
        self._plain.feed(html)
        return super().block_html(html)

    def inline_math(self, body: str) -> str:
        if self._plain.open_tags:
            return super().inline_math(body)
        return mathml.typeset(body, display=False)

    def block_math(self, body: str) -> str:
        if self._plain.open_tags:
            return super().block_math(body)
        return mathml.typeset(body, display=True)

    def latex_environment(self, name: str, body: str) -> str:
        if self._plain.open_tags:
            return super().latex_environment(name, body)
        return mathml.typeset(rf"\begin{{{name}}}{body}\end{{{name}}}", display=True)

    def image(self, text: str, url: str, title: str | None = None) -> str:
        try:
            return super().image(text, url, title)
        except InvalidNotebook:  # its attachment was left behind in another cell
            return text

    def link(self, text: str, url: str, title: str | None = None) -> str:
        address, mark, fragment = url.partition("#")
        path = PurePosixPath(address)
        if path.suffix == ".ipynb" and len(path.parts) == 1:
            return super().link(text, f"../{path.stem}/{path.stem}.html{mark}{fragment}", title)
        if address.startswith("../docs/"):  # a run's folder can be anywhere, and the wheel holds no docs
            return f"{text} (in fslkit's <code>{self.escape_html(address.removeprefix('../'))}</code>)"
        return super().link(text, url, title)
