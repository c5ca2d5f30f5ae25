"""Reports as a real browser lays them out."""

import base64
import re
import shutil

import nbformat
import pytest

pytestmark = pytest.mark.slow

WIDTHS = [390, 1440]
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
CELLS = [
    "import benchlib\nfrom benchlib import notebook, plots\n"
    "parameters = notebook.read_parameters('wide', globals())",
    """
def setup(network, batch, dtype, layout, variant):
    if (batch, variant) == (64, "third"):
        raise ValueError("A reason that goes on. " * 9 + "x" * 120)
    steps = {"forward": lambda: 1, "backward": lambda: 2, "update": lambda: 3}
    return benchlib.Workload(phases=steps, items=batch, flops=batch, bytes=batch)

variants = ["a_baseline_with_a_long_name_that_has_no_spaces_at_all", "第二个", "third"]
cases = benchlib.grid(
    [{"network": "mobilenet_v3_small", "dtype": "float32", "layout": "contiguous", "batch": 1},
     {"network": "wide_resnet101_2", "dtype": "bfloat16", "layout": "strided", "batch": 64}],
    variant=variants,
)
run = benchlib.measure(setup, cases, compare="variant", **parameters.settings())""",
    "notebook.findings(run, [])",
    "plots.speedups(run)",
    "plots.phases(run, by='network')",
    "plots.heat_map(run, 'variant', ['network', 'layout'])",
    "notebook.table(run)",
    "run",
    "notebook.footer(run, parameters)",
]


@pytest.fixture(scope="module")
def pages(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    for name in ("notebooks", "params/wide"):
        (folder / name).mkdir(parents=True)
    code = nbformat.v4.new_code_cell
    first = code(
        "rounds = 9  # mine\nseconds = 0.004\nout = None", metadata={"tags": ["parameters"]}
    )
    cells = [nbformat.v4.new_markdown_cell("# Wide"), first, *map(code, CELLS)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), folder / "notebooks/wide.ipynb")
    (folder / "params/wide/a_config_with_quite_a_long_name_of_its_own.yaml").write_text("rounds: 2")
    done = cli("run", "params/wide", "--out", "reports/o", cwd=folder)
    assert "5 ok, 1 error" in done.stderr, done.stderr
    (report,) = folder.glob("reports/o/*/*/report.html")
    return report, folder / "reports/o/index.html"


@pytest.fixture(scope="module")
def visit():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=QUIET)

        def opened(path, width):
            page = browser.new_page(viewport={"width": width, "height": 900})
            page.goto(path.as_uri())
            return page

        yield opened


def test_a_report_has_the_values_in_effect_and_no_path(pages):
    report, _ = pages
    for path in (report, report.with_suffix(".ipynb")):
        assert str(report.parents[4]) not in path.read_text(encoding="utf-8")
    text = re.sub("<[^>]*>", "", report.read_text(encoding="utf-8"))
    assert "rounds = 2  # mine" in text and "rounds = 9" not in text


@pytest.mark.parametrize("width", WIDTHS)
def test_nothing_scrolls_sideways_or_is_clipped_with_every_fold_open(pages, visit, width):
    for path in pages:
        page = visit(path, width)
        page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        overflow = "parts => parts.filter(part => part.scrollWidth > part.clientWidth + 1).length"
        assert page.eval_on_selector_all(".output, .entry, footer", overflow) == 0


@pytest.mark.parametrize("width", WIDTHS)
def test_the_result_and_the_warnings_are_in_view(pages, visit, width):
    page = visit(pages[0], width)
    headings = page.locator(".benchlib-table").first.locator("th")
    in_view = [
        heading.inner_text()
        for heading in headings.all()
        if (box := heading.bounding_box())["x"] + box["width"] <= width
    ]
    assert in_view[:3] == ["case", "speed-up", "verdict"]
    assert width < 1000 or len(in_view) == headings.count()
    assert "A reason that goes on" in page.locator(".benchlib-notes").first.inner_text()


@pytest.mark.parametrize("width", WIDTHS)
def test_labels_of_plots_can_be_read(pages, visit, width):
    shown = "images => images.map(i => [i.currentSrc, i.clientWidth, i.naturalWidth])"
    images = visit(pages[0], width).eval_on_selector_all("img", shown)
    assert len(images) == 4
    for source, pixels, natural in images:
        if source.startswith("data:image/svg"):
            svg = base64.b64decode(source.partition(",")[2]).decode()
            inches = float(re.search(r'width="([\d.]+)pt"', svg)[1]) / 72
            points = min(map(float, re.findall(r"font(?:-size)?: (?:\d+ )?([\d.]+)px", svg)))
        else:
            inches, points = natural / 140, 8
        assert points / 72 * pixels / inches >= 10  # pixels


def test_print_shows_whole_tables(pages, visit):
    page = visit(pages[0], 700)
    page.emulate_media(media="print")
    table = page.locator(".benchlib-table").first
    # Two rounds can give an interval this long.
    figure = table.locator("td span[style*=nowrap]").first
    figure.evaluate("span => span.textContent = '[0.000000123, 123,000,000,000,000,000,000,000]'")
    assert table.evaluate("box => getComputedStyle(box).maxHeight") == "none"
    assert page.evaluate("document.documentElement.scrollWidth") <= 700


def test_a_notebooks_outputs_bring_no_colours_that_a_dark_theme_would_clash_with(pages):
    book = nbformat.read(pages[0].with_suffix(".ipynb"), 4)
    outputs = [output for cell in book.cells for output in cell.get("outputs", ())]
    markup = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    assert "<table" in markup and not re.search("color|background", markup)
