"""LaTeX to MathML, which a browser typesets with no script and no download."""

import html
import itertools
from xml.etree.ElementTree import Element, tostring

from latex2mathml.converter import convert_to_element

ALIGNED_ENVIRONMENTS = ("align", "aligned", "gather", "gathered")  # of this family, every latex2mathml reads align*
FUNCTIONS = "arg cos cosh det dim exp lim ln log max min sin sinh tan tanh".split()
TIGHT_SYMBOLS = ("/", ".", "|", "‖")  # TeX sets these with no space, and browsers with a binary operator's
PRIMES = ("′", "″", "‴")
THIN_SPACE = "0.1667em"


def typeset(latex: str, display: bool) -> str:
    """HTML for an equation. One that cannot be converted is shown as it was typed."""
    try:
        math = _convert(latex, display)
    except Exception:  # latex2mathml's errors share no base class
        fence = "$$" if display else "$"
        return f'<code class="latex">{html.escape(fence + latex + fence)}</code>'
    markup = tostring(math, encoding="unicode", short_empty_elements=False)
    return f'<span class="equation">{markup}</span>' if display else markup


def _convert(latex: str, display: bool) -> Element:
    if latex.count("{") - latex.count(r"\{") != latex.count("}") - latex.count(r"\}"):
        raise ValueError("latex2mathml would drop a part of an equation whose braces do not match")
    for name in ALIGNED_ENVIRONMENTS:
        latex = latex.replace(rf"\begin{{{name}}}", r"\begin{align*}").replace(rf"\end{{{name}}}", r"\end{align*}")
    math = convert_to_element(latex, display="block" if display else "inline")
    del math.attrib["xmlns"]  # HTML needs none, and nbconvert would turn it into a prefix within a heading
    for element in math.iter():
        if element.tag == "mi" and _was_not_understood(element.text or ""):
            raise ValueError(f"latex2mathml does not know {element.text}")
        element.text = element.text and html.unescape(element.text)  # it holds character references as plain text
    for element in math.iter():
        _mend_symbol(element)
        if element.tag == "mrow":
            _space_functions(element)
    return math


def _was_not_understood(text: str) -> bool:
    """latex2mathml passes on an unknown command, or an unknown environment's column mark, as a variable's name."""
    return text == "&" or (text.startswith("\\") and len(text) > 1)


def _mend_symbol(element: Element) -> None:
    """Where a browser would set a symbol otherwise than TeX does."""
    if element.tag == "mi" and element.text in ("~", "∼"):
        element.tag, element.text = "mo", "∼"
    if element.tag == "msup" and element[-1].text in PRIMES:  # a prime's glyph is raised already
        element.tag = "mrow"
    if element.tag == "mo" and element.text in TIGHT_SYMBOLS:
        element.attrib |= {"lspace": "0", "rspace": "0"}
        element.attrib.setdefault("stretchy", "true" if "fence" in element.attrib else "false")
    if element.tag == "mo" and "minsize" in element.attrib:  # \big and its like
        element.attrib |= {"stretchy": "true", "symmetric": "true"}


def _space_functions(row: Element) -> None:
    """Keep "a sin x" from running together."""
    for before, after in itertools.pairwise(row):
        if "mo" not in (before.tag, after.tag) and (before.text in FUNCTIONS or after.text in FUNCTIONS):
            after.set("style", f"margin-left: {THIN_SPACE}")
