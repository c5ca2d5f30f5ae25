"""A figure that displays itself in a notebook, and can be redrawn at another width."""

import base64
import contextlib
import functools
import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, ParamSpec

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure

from benchlib.errors import InputError, suggestion
from benchlib.files import expand_user
from benchlib.plots.fitting import fit_text
from benchlib.report.sections import NARROW_IMAGE

# At 100 pixels per inch, the first width fills a report's page, and the second a phone's screen.
PAGE_INCHES = 10.5
COLUMN_INCHES = 3.4
# Images have more pixels than are shown, so that they stay sharp on dense screens.
_DPI = 140
_WIDTH_LIMITS = (2.5, 40)
# matplotlib's own font has no Chinese, Japanese or Korean. These come with common systems.
_FALLBACK_FONTS = (
    *("Noto Sans CJK SC", "Noto Sans CJK JP", "Source Han Sans SC", "WenQuanYi Zen Hei"),
    *("WenQuanYi Micro Hei", "PingFang SC", "Hiragino Sans GB", "Microsoft YaHei"),
    *("Malgun Gothic", "Arial Unicode MS", "Droid Sans Fallback"),
)

Arguments = ParamSpec("Arguments")
width_inches = ContextVar("width_inches", default=PAGE_INCHES)  # of the figure being made


@functools.cache
def _fonts() -> list[str]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return [
        "DejaVu Sans",
        *[name for name in _FALLBACK_FONTS if name in installed][:2],
        "sans-serif",
    ]


@contextlib.contextmanager
def _own_look() -> Iterator[None]:
    """Apply benchlib's fonts, and keep text as text in SVG and PDF, as publishers require."""
    look: Any = {"font.family": _fonts(), "svg.fonttype": "none", "pdf.fonttype": 42}
    log = logging.getLogger(font_manager.__name__)  # it warns of each fallback font without bold
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with matplotlib.rc_context(look):
            yield
    finally:
        log.setLevel(level)


class Plot(Figure):
    """A matplotlib figure that displays itself in a notebook, and does not use pyplot's state."""

    _redraw: Callable[[], "Plot | None"] | None = None

    def save(self, path: str | os.PathLike[str], width: float = COLUMN_INCHES) -> None:
        """Save the plot as a PDF, SVG or PNG file, redrawn for a `width` in inches.

        The default width fits one column of a two-column paper. Redrawing discards any changes that
        you have made to this figure. To keep them, use matplotlib's `savefig`.
        """
        path = expand_user(path)
        formats = ("pdf", "svg", "png")
        suffix = path.suffix[1:].lower()
        if suffix not in formats:
            raise InputError(
                f"{path.name} must end in .pdf, .svg or .png. "
                f"{suggestion(suffix, formats, or_list=False)}".strip()
            )
        narrowest, widest = _WIDTH_LIMITS
        if not (isinstance(width, int | float) and narrowest <= width <= widest):
            raise InputError(f"width is in inches, from {narrowest} to {widest}.")
        try:
            self._at_width(width).savefig(path, format=suffix, dpi=300)
        except OSError as error:
            raise InputError(f"Can't write {path}: {error.strerror}.") from None

    def savefig(self, *arguments: Any, **options: Any) -> None:  # type: ignore[override]
        with _own_look():
            super().savefig(*arguments, **options)

    def _at_width(self, inches: float) -> "Plot":
        token = width_inches.set(inches)
        try:
            redrawn = self._redraw() if self._redraw else None
            return redrawn or self
        finally:
            width_inches.reset(token)

    def _encoded(self, kind: str) -> str:
        """Return the figure as a base64-encoded image of the given format."""
        file = io.BytesIO()
        # The layout is run separately, because savefig would draw everything twice to get it.
        engine = self.get_layout_engine()
        with _own_look():
            if engine:
                engine.execute(self)
            self.set_layout_engine(None)
            try:
                self.savefig(file, format=kind, dpi=_DPI)
            finally:
                self.set_layout_engine(engine)
        return base64.b64encode(file.getvalue()).decode()

    def wide_image(self) -> tuple[str, str]:
        """Return the MIME type and the base64 data of the full-width image.

        It is a PNG, or an SVG if a glyph is missing here, because the reader's browser may have it.
        """
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            png = self._encoded("png")
            if any("missing from" in str(warning.message) for warning in caught):
                return "image/svg+xml", self._encoded("svg")
        return "image/png", png

    def narrow_image(self) -> str:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            return self._at_width(COLUMN_INCHES)._encoded("svg")

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, str], dict[str, Any]]:
        # matplotlib marks a figure as stale when it is edited, but drawing it does that too.
        is_unchanged = not self.stale
        kind, image = self.wide_image()
        data = {"text/plain": self.get_suptitle().replace("\n", " ")}
        data[kind] = image if kind == "image/png" else base64.b64decode(image).decode()
        if is_unchanged and self._redraw:  # a redrawn image would lack the user's changes
            data[NARROW_IMAGE] = self.narrow_image()
        self.stale = not is_unchanged
        return data, {kind: {"width": round(self.get_figwidth() * 100)}}


def redrawable(draw: Callable[Arguments, Plot | None]) -> Callable[Arguments, Plot | None]:
    """Decorate a function that makes a Plot, so that the plot can be redrawn at another width."""

    @functools.wraps(draw)
    def drawn(*arguments: Arguments.args, **options: Arguments.kwargs) -> Plot | None:
        with _own_look():
            if figure := draw(*arguments, **options):
                fit_text(figure)
                figure._redraw = functools.partial(drawn, *arguments, **options)
                figure.stale = False
        return figure

    return drawn
