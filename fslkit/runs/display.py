"""Show pictures, videos and sliders in a notebook, so that they also survive saving, reopening and HTML."""

import base64
import html
import io
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import matplotlib
from IPython.display import Video, display
from matplotlib.figure import Figure

from fslkit.plots import videos
from fslkit.runs import kernel

DOTS_PER_INCH = 110


def png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=DOTS_PER_INCH)
    return file.getvalue()


def pdf(figure: Figure) -> bytes:
    """For a figure that `png` has laid out. Its fonts are TrueType, as journals ask, and it holds no date."""
    figure.set_layout_engine("none")
    file = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(file, format="pdf", metadata={"CreationDate": None})
    return file.getvalue()


def picture(content: bytes, caption: str) -> None:
    """A PNG with its caption, which is also its alt text."""
    _show(display, content, caption)
    text(caption)


def text(words: str, tag: str = "em") -> None:
    """A paragraph that is read as neither Markdown, HTML nor mathematics."""
    paragraph = f'<p class="tex2jax_ignore mathjax_ignore"><{tag}>{html.escape(words)}</{tag}></p>'
    display({"text/html": paragraph, "text/plain": words}, raw=True)


def video(mp4: bytes, caption: str) -> None:
    """A player, below a strip of frames: Jupyter plays nothing in a notebook that is not yet trusted."""
    _show(display, png(videos.strip(mp4)), f"Frames of a video. {caption}")
    display(Video(mp4, embed=True, mimetype="video/mp4", html_attributes='controls loop muted style="max-width:100%"'))
    text(f"{caption} (Jupyter plays a video once you run its cell, or trust the notebook.)")


def slider(draw: Callable[[Any], Figure], name: str, values: Sequence[Any], start: Any, caption: str) -> None:
    """The picture is an ordinary output that the slider replaces, so a saved notebook needs no widget state."""
    if not kernel.has_a_reader():
        picture(png(draw(start)), f"{caption} Here {name} = {start}. Run the notebook yourself to get the slider.")
        return

    import ipywidgets

    draw = _with_todays_variables(draw)  # so that the slider still works after a later cell has reused a name

    def show(output: Callable[..., Any], value: Any) -> Any:
        return _show(output, png(draw(value)), f"{caption} Here {name} = {value}.")

    control = ipywidgets.SelectionSlider(
        options=list(values),
        value=start,
        description=name,
        continuous_update=False,
        style={"description_width": "initial"},
        layout={"width": "36em"},
    )
    display(control)
    shown = show(partial(display, display_id=True), start)
    control.observe(lambda change: show(shown.update, change.new), "value")
    text(caption)


def _show(output: Callable[..., Any], content: bytes, alt: str) -> Any:
    """Hand a PNG to `display` or its like. The IPython on Colab has no `Image(alt=...)`."""
    bundle = {"image/png": base64.b64encode(content).decode(), "text/plain": alt}
    return output(bundle, raw=True, metadata={"image/png": {"alt": alt}})


def _with_todays_variables(draw: Callable[[Any], Figure]) -> Callable[[Any], Figure]:
    """A copy of a notebook's function that keeps seeing the notebook's variables as they are now."""
    if not isinstance(draw, FunctionType):
        return draw
    variables = dict(draw.__globals__)

    def copied(function: FunctionType) -> FunctionType:
        twin = FunctionType(function.__code__, variables, None, function.__defaults__, function.__closure__)
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin

    for name, value in draw.__globals__.items():
        if isinstance(value, FunctionType) and value.__globals__ is draw.__globals__:
            variables[name] = copied(value)
    return copied(draw)
