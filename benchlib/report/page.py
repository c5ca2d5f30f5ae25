"""An executed notebook as one HTML file that needs no network and runs no script."""

import base64
import html
import mimetypes
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import jinja2
import nbformat
from bs4 import BeautifulSoup
from nbconvert.filters import markdown2html, strip_ansi
from nbformat import NotebookNode
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from benchlib.errors import InputError
from benchlib.report.html_table import html_text
from benchlib.report.parameters import with_values_in_effect
from benchlib.report.sections import NARROW_IMAGE, file_stem, with_narrow_form

TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")), autoescape=True
)
TEMPLATES.filters["html_text"] = html_text
_PROGRESS_BAR = re.compile(r"(.* elapsed, \S+ left.*|Starting +\S+ elapsed)\s*")
_MIN_SECTIONS_FOR_CONTENTS = 5
_UNFINISHED = "This notebook has not run to its end, so some results are missing."
_ACTIVE_TAGS = ["script", "link", "iframe", "object", "embed", "video", "audio", "base", "meta"]


def read_notebook(path: Path) -> NotebookNode:
    try:
        notebook = nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4)
        for cell in notebook.cells:
            cell.metadata.setdefault("tags", [])
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None
    except Exception as error:
        cause = str(error).partition("\n")[0][:120]
        raise InputError(f"{path} is not a Jupyter notebook: {cause}") from None
    return notebook


class _Layout:
    """Sorts a notebook's cells into the blocks of a page, and folds their code away."""

    def __init__(self) -> None:
        self.lead: list[str] = []  # the blocks that move up to just below the title
        self.blocks: list[str] = []
        self._folded: list[NotebookNode] = []  # neighbouring code cells share one fold
        # Prose with the tag `about-output` waits here, and is dropped unless an output follows.
        self._heading = self._prose = ""

    def add_markdown(self, cell: NotebookNode) -> None:
        if "about-code" in cell.metadata.tags:
            self._folded.append(cell)
            return
        self._prose = _markdown(cell)
        if heading := re.match(r"\s*<h2.*?</h2>", self._prose, re.DOTALL):
            self._heading, self._prose = heading[0], self._prose[heading.end() :]
        if "about-output" not in cell.metadata.tags:
            self._flush()

    def add_code(self, cell: NotebookNode) -> None:
        shown = []
        for output in _merged(cell.outputs):
            markup = _output(output)
            if output.output_type == "error":
                self.lead.insert(0, markup)
            elif 'class="benchlib-findings"' in markup:
                self.lead.append(markup)
            elif markup and "main-plot" in cell.metadata.tags and output.output_type != "stream":
                self.lead.append(f'<div class="main-plot">{markup}{self._prose}</div>')
                self._prose = ""
            elif markup:
                shown.append(markup)
            if 'class="benchlib-footer"' in markup:  # drop the prose that awaits an output
                self._heading = self._prose = ""
        if shown and (self._heading or self._prose):
            self._flush()
        self._folded.append(cell)
        for markup in shown:
            self._flush(markup)

    def finish(self) -> None:
        self._heading = self._prose = ""
        self._flush()

    def _flush(self, output: str = "") -> None:
        """Add the waiting code and prose to the page, followed by `output`."""
        fold = _fold(self._folded) if self._folded else ""
        self.blocks += filter(None, [fold, self._heading + self._prose, output])
        self._folded, self._heading, self._prose = [], "", ""


def render(notebook: NotebookNode, folder: Path) -> str:
    """Render the notebook: its title, any failure, the first findings, the main plot, the rest.

    The main plot is the output of the cell tagged `main-plot`. Images are read from `folder`.
    """
    # The failure itself is shown instead of papermill's pointers to it.
    cells = [c for c in notebook.cells if "papermill-error-cell-tag" not in c.metadata.tags]
    cells = with_values_in_effect([c for c in cells if "not-in-report" not in c.metadata.tags])
    layout = _Layout()
    for cell in cells:
        if cell.cell_type == "markdown":
            layout.add_markdown(cell)
        elif cell.cell_type == "code" and cell.source.strip():
            layout.add_code(cell)
    layout.finish()
    if _has_stopped_silently(cells):
        layout.lead.insert(0, f'<pre class="failure"><b>{_UNFINISHED}</b></pre>')
    title_blocks = 1 if cells and cells[0].cell_type == "markdown" else 0
    parts = [*layout.blocks[:title_blocks], *layout.lead, *layout.blocks[title_blocks:]]
    body = _offline("\n".join(parts), folder)
    if (plots := body.select(".main-plot")) and (further := body.select_one(".benchlib-further")):
        plots[-1].insert_after(further)
    _add_contents(body)
    if body.h1 and (name := file_stem(body.h1.get_text())):
        for link in body.select("a.benchlib-save"):
            link["download"] = f"{name}-{link['download']}"
    findings = body.select_one(".benchlib-findings")
    if body.h1 and findings and findings.get("data-subject"):
        body.h1.append(f": {findings['data-subject']}")
    return TEMPLATES.get_template("page.html").render(
        title=body.h1.get_text() if body.h1 else "benchlib report",
        body=str(body),
        extra_style="\n".join(HtmlFormatter().get_token_style_defs(".highlight")),
    )


def _has_stopped_silently(cells: list[NotebookNode]) -> bool:
    """Return whether papermill left cells unexecuted without an error, as when it is killed."""
    code = [cell for cell in cells if cell.cell_type == "code"]
    has_error = any(output.output_type == "error" for cell in code for output in cell.outputs)
    statuses = [
        c.metadata.get("papermill", {}).get("status") for c in code if not c.execution_count
    ]
    return "pending" in statuses and not has_error


def title_and_headline(page: str) -> tuple[str, str]:
    """Return a rendered page's title, and its failure or else its first finding."""
    soup = BeautifulSoup(page, "html.parser")
    title, first = soup.h1, soup.select_one(".failure b, .benchlib-findings li")
    return title.get_text() if title else "", first.get_text() if first else ""


def _fold(cells: list[NotebookNode]) -> str:
    content = "".join(
        _markdown(cell)
        if cell.cell_type == "markdown"
        else highlight(cell.source, PythonLexer(), HtmlFormatter())
        for cell in cells
    )
    has_parameters = any("parameters" in cell.metadata.tags for cell in cells)
    caption = "Parameters and code" if has_parameters else "Code"
    return f"<details><summary>{caption}</summary>{content}</details>"


def _add_contents(body: BeautifulSoup) -> None:
    """Add a table of contents to a long report, after the findings and the main plot."""
    headings = [each for each in body.find_all("h2") if not each.find_parent("details")]
    if len(headings) < _MIN_SECTIONS_FOR_CONTENTS:
        return
    items = ""
    for number, heading in enumerate(headings, 1):
        heading["id"] = heading.get("id") or f"section-{number}"
        target, text = html.escape(str(heading["id"])), html.escape(heading.get_text())
        items += f'<li><a href="#{target}">{text}</a></li>'
    contents = BeautifulSoup(f"<nav><b>Contents</b><ul>{items}</ul></nav>", "html.parser")
    if plots := body.select(".main-plot"):
        plots[-1].insert_after(contents)
    else:
        (headings[0].find_parent(class_="benchlib-further") or headings[0]).insert_before(contents)


def _markdown(cell: NotebookNode) -> str:
    source = cell.source
    for name, formats in cell.get("attachments", {}).items():
        for kind, data in formats.items():
            source = source.replace(f"attachment:{name}", f"data:{kind};base64,{data}")
    return str(markdown2html(source))


def _merged(outputs: list[NotebookNode]) -> list[NotebookNode]:
    """Join consecutive outputs of the same stream."""
    merged: list[NotebookNode] = []
    for output in outputs:
        if merged and output.output_type == "stream" and merged[-1].get("name") == output.name:
            merged[-1] = nbformat.from_dict({**output, "text": merged[-1].text + output.text})
        else:
            merged.append(output)
    return merged


def _pre(text: str) -> str:
    return f"<pre>{html.escape(strip_ansi(text))}</pre>"


def _output(output: NotebookNode) -> str:
    if output.output_type == "error":
        message = html.escape(f"{output.ename}: {output.evalue}")
        frames = _pre("\n".join(output.traceback))
        return (
            f'<pre class="failure"><b>{message}</b></pre>'
            f"<details><summary>Traceback</summary>{frames}</details>"
        )
    if output.output_type == "stream":
        # As in a terminal, the text after a carriage return replaces the line.
        lines = [line.rstrip("\r").rpartition("\r")[2] for line in output.text.split("\n")]
        text = "\n".join(line for line in lines if not _PROGRESS_BAR.fullmatch(line)).strip("\n")
        if text.strip() and output.name == "stderr":
            return f"<details><summary>Log messages</summary>{_pre(text)}</details>"
        return _pre(text) if text.strip() else ""
    content = _rich(output.data, output.metadata)
    return f'<div class="output">{content}</div>' if content.strip() else ""


def _rich(data: Any, metadata: Any) -> str:
    images = {kind: data[kind] for kind in ("image/png", "image/jpeg") if kind in data}
    if NARROW_IMAGE in data and "image/svg+xml" in data:
        images["image/svg+xml"] = base64.b64encode(data["image/svg+xml"].encode()).decode()
    for kind, encoded in images.items():
        width = metadata.get(kind, {}).get("width")
        size = f' width="{int(width)}"' if width else ""
        source, text = (html.escape(part.strip()) for part in (encoded, data.get("text/plain", "")))
        image = f'<img src="data:{kind};base64,{source}" alt="{text}"{size}>'
        if NARROW_IMAGE in data:
            return with_narrow_form(image, data[NARROW_IMAGE], data.get("text/plain", ""))
        return image
    if "text/markdown" in data:
        return str(markdown2html(data["text/markdown"]))
    text = data.get("text/plain", "")
    return str(data.get("text/html") or data.get("image/svg+xml") or (text and _pre(text)))


def _offline(markup: str, folder: Path) -> BeautifulSoup:
    """Embed local images, turn remote ones into links, and drop all else that loads or runs."""
    soup = BeautifulSoup(markup, "html.parser")
    for tag in [*soup.find_all(_ACTIVE_TAGS), *soup.select("a.anchor-link")]:
        tag.decompose()
    for image in soup.find_all("img"):
        source = str(image.get("src", ""))
        if source.startswith("data:"):
            continue
        kind, path = mimetypes.guess_type(source)[0] or "", folder / unquote(source)
        if kind.startswith("image/") and "//" not in source and path.is_file():
            image["src"] = f"data:{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"
        else:
            link = soup.new_tag("a", href=source)
            link.string = str(image.get("alt") or source)
            image.replace_with(link)
    return soup
