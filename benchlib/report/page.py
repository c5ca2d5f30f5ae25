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
from benchlib.report.parameters import with_values_in_effect
from benchlib.report.sections import NARROW_IMAGE, with_narrow_form

TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")), autoescape=True
)
_PROGRESS_BAR = re.compile(r"(.* (elapsed|gone), \S+ left|Starting +\S+ (elapsed|gone))\s*")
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


def render(notebook: NotebookNode, folder: Path) -> str:
    """The title, then any failure, then the findings, then the rest. Images come from `folder`."""
    # The failure itself is shown instead of papermill's pointers to it.
    cells = [c for c in notebook.cells if "papermill-error-cell-tag" not in c.metadata.tags]
    cells = with_values_in_effect([c for c in cells if "not-in-report" not in c.metadata.tags])
    blocks: list[str] = []
    lead: list[str] = []  # what moves up to just below the title
    folded: list[NotebookNode] = []  # neighbouring code cells share one fold

    def add(shown: str) -> None:
        blocks.extend([_fold(folded), shown] if folded else [shown])
        folded.clear()

    for cell in cells:
        if cell.cell_type == "markdown":
            add(_markdown(cell))
        elif cell.cell_type == "code" and cell.source.strip():
            folded.append(cell)
            for output in _merged(cell.outputs):
                shown = _output(output)
                if output.output_type == "error":
                    lead.insert(0, shown)
                elif 'class="benchlib-findings"' in shown:
                    lead.append(shown)
                elif shown:
                    add(shown)
    add("")
    opening = 1 if cells and cells[0].cell_type == "markdown" else 0
    body = _offline("\n".join([*blocks[:opening], *lead, *blocks[opening:]]), folder)
    return TEMPLATES.get_template("page.html").render(
        title=body.h1.get_text() if body.h1 else "benchlib report",
        body=str(body),
        extra_style="\n".join(HtmlFormatter().get_token_style_defs(".highlight")),
    )


def headline(page: str) -> str:
    """A rendered page's failure, or else its first finding."""
    first = BeautifulSoup(page, "html.parser").select_one(".failure b, .benchlib-findings li")
    return first.get_text() if first else ""


def _fold(cells: list[NotebookNode]) -> str:
    has_parameters = any("parameters" in cell.metadata.tags for cell in cells)
    code = "".join(highlight(cell.source, PythonLexer(), HtmlFormatter()) for cell in cells)
    caption = "Parameters" if has_parameters else "Code"
    return f"<details><summary>{caption}</summary>{code}</details>"


def _markdown(cell: NotebookNode) -> str:
    source = cell.source
    for name, formats in cell.get("attachments", {}).items():
        for kind, data in formats.items():
            source = source.replace(f"attachment:{name}", f"data:{kind};base64,{data}")
    return str(markdown2html(source))


def _merged(outputs: list[NotebookNode]) -> list[NotebookNode]:
    """Joins the pieces in which one stream arrived."""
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
        lines = [line.rstrip("\r").rpartition("\r")[2] for line in output.text.split("\n")]
        text = "\n".join(line for line in lines if not _PROGRESS_BAR.fullmatch(line)).strip("\n")
        if text.strip() and output.name == "stderr":
            return f"<details><summary>Messages</summary>{_pre(text)}</details>"
        return _pre(text) if text.strip() else ""
    return f'<div class="output">{_rich(output.data, output.metadata)}</div>'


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
    return str(
        data.get("text/html") or data.get("image/svg+xml") or _pre(data.get("text/plain", ""))
    )


def _offline(markup: str, folder: Path) -> BeautifulSoup:
    """Embeds local images, turns remote ones into links, and drops all else that loads or runs."""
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
