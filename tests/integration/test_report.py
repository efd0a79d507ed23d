"""The full report of the format 1 results, as files and in a browser, and the notebooks."""

import shutil
from itertools import product
from pathlib import Path
from typing import NamedTuple

import nbclient
import nbformat
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import analysis
from analysis.report import write_report
from tests.analysis.commands import invoke_command
from tests.analysis.stored_outputs import FORMAT_1_OUTPUT
from tests.analysis.synthetic_results import create_outcome_rows, create_results, write_results
from tests.integration.processes import skip_outside_ci

# A victim in the stored results.
NAME_WITH_MARKUP = '<b>&"x'
LONG_NAMES = [
    "timm/resnet50.tv_in1k",
    "timm/resnet50.a1_in1k",
    "timm/densenet121.tv_in1k",
    "timm/vit_base_patch16_224.augreg2_in21k_ft_in1k",
    "timm/swin_tiny_patch4_window7_224.ms_in1k",
    "transformers/facebook/convnextv2-tiny-22k-224",
    "wide_resnet_28_10_adversarially_trained_with_synthetic_data_seed_3",
]
# Lists the elements that are outside the window, or that have content to scroll.
OVERFLOW_SCRIPT = """[...document.body.querySelectorAll("*")]
    .filter(element => element.getBoundingClientRect().right > innerWidth
        || (element.clientWidth && element.scrollWidth > element.clientWidth + 1)
        || (element.matches("div") && element.scrollHeight > element.clientHeight + 1))
    .map(element => element.outerHTML.slice(0, 80))"""


class ReportRun(NamedTuple):
    output_directory: Path
    stdout: str


@pytest.fixture(scope="module")
def report_run(tmp_path_factory):
    output_directory = shutil.copytree(FORMAT_1_OUTPUT, tmp_path_factory.mktemp("report") / "output")
    with pytest.MonkeyPatch.context() as monkeypatch:
        # One figure per section covers every kind of figure.
        monkeypatch.setattr("analysis.report.sections.MAX_FIGURE_COUNT", 1)
        result = invoke_command("report", output_directory)
    assert result.exit_code == 0
    return ReportRun(output_directory, result.stdout)


def test_command_prints_findings(report_run):
    assert "Finding: vanished gradients" in report_run.stdout


def test_figures_and_tables_are_written_as_files(report_run):
    directory = report_run.output_directory / "report"
    assert (directory / "rates-1.pdf").read_bytes().startswith(b"%PDF")
    assert Image.open(directory / "matrix-1.png").width > 900
    assert len(pd.read_csv(directory / "rates.csv")) == len(analysis.load(FORMAT_1_OUTPUT).rates())
    assert "worst" in (directory / "cases.tex").read_text()


def test_new_report_deletes_only_stale_report_files(report_run, tmp_path):
    output_directory = shutil.copytree(report_run.output_directory, tmp_path / "output")
    user_file = output_directory / "report" / "notes.txt"
    user_file.touch()
    assert invoke_command("report", output_directory, "goal=all").exit_code == 0
    assert not (output_directory / "report" / "matrix-1.png").exists()
    assert user_file.exists()


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        skip_outside_ci("requires chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(scope="module")
def long_names_uri():
    """The report of 2 sources and 2 epsilons on 7 victims with long names."""
    rows = []
    for source, level, (victim_index, victim) in product(LONG_NAMES[:2], (8, 16), enumerate(LONG_NAMES)):
        pattern = ("1" * (10 if victim == source else level // 8 + victim_index)).ljust(10, "0")
        values = {"attack": "transfer", "settings": {"epsilon": level / 255, "norm": "linf"}, "linf": level / 255}
        rows += create_outcome_rows(pattern, source=source, victim=victim, **values)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("analysis.report.sections.MAX_FIGURE_COUNT", 1)
        return Path(write_report(create_results(*rows))).resolve().as_uri()


def open_page(browser, uri, width=1200):
    page = browser.new_page(offline=True, viewport={"width": width, "height": 800})
    page.goto(uri)
    return page


def read_main_column(page, column_number):
    cells = page.locator(f"#result tbody td:nth-child({column_number})")
    return [text.partition(" [")[0] for text in cells.all_text_contents()]


def test_page_renders_in_offline_browser(browser, report_run):
    page_uri = (report_run.output_directory / "report.html").as_uri()
    requested_urls = []
    messages = []
    page = browser.new_page(offline=True)
    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("console", messages.append)
    page.on("pageerror", lambda error: messages.append(error))
    page.goto(page_uri)

    assert [url for url in requested_urls if not url.startswith("data:")] == [page_uri]
    assert not messages
    image_widths = page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")
    assert len(image_widths) > 50
    assert all(image_widths)
    assert page.get_by_role("cell", name=NAME_WITH_MARKUP, exact=True).count()
    assert page.locator("#result th").get_by_text(NAME_WITH_MARKUP, exact=True).count()
    assert not page.locator("b").count()
    assert page.inner_text("#progress").startswith("Complete: 212 rows")
    assert "mnist-cw-distilled" in page.locator(".finding").first.inner_text()
    assert page.evaluate(OVERFLOW_SCRIPT) == []


@pytest.mark.parametrize("width", [1200, 400])
def test_page_opens_with_the_result_and_nothing_overflows(browser, long_names_uri, width):
    page = open_page(browser, long_names_uri, width)
    assert page.evaluate(OVERFLOW_SCRIPT) == []
    table, figure, findings = (
        page.locator(name).bounding_box() for name in ("#result table", "#result img", "#findings")
    )
    assert table["y"] < figure["y"] < findings["y"]
    expect(page.locator("#result tbody tr").first).to_be_in_viewport(ratio=1)
    assert page.locator("#result .stacked").count() == (width == 400)
    assert "timm/" not in page.inner_text("#result")
    assert all(name in page.inner_text("#model-names") for name in LONG_NAMES)


def test_table_is_sorted_by_number_in_both_directions(browser, long_names_uri):
    page = open_page(browser, long_names_uri)
    heading = page.locator("#result").get_by_role("button", name="resnet50.a1_in1k")
    column_number = heading.evaluate("button => button.parentElement.cellIndex + 1")
    heading.click()
    assert read_main_column(page, column_number) == ["20.0", "30.0", "100.0*", "100.0*"]
    heading.click()
    assert read_main_column(page, column_number) == ["100.0*", "100.0*", "30.0", "20.0"]


def test_table_is_filtered_by_every_term(browser, long_names_uri):
    page = open_page(browser, long_names_uri)
    page.locator("#result input").fill("16/255 A1_in1k")
    assert read_main_column(page, 1) == ["transfer (epsilon 16/255)"]
    assert read_main_column(page, 2) == ["resnet50.a1_in1k"]


def test_long_table_shows_all_rows_on_request(browser, long_names_uri):
    container = open_page(browser, long_names_uri).locator("#rates ~ .table-container").first
    assert container.locator("tbody tr").count() == 16
    container.get_by_role("button", name="Show all 28 rows").click()
    assert container.locator("tbody tr").count() == 28


@pytest.mark.parametrize(("name", "expected_figure_count"), [("transfer-kappa", 3), ("ensembles", 2), ("sql", 0)])
def test_notebook_displays_figures_and_tables(name, expected_figure_count, monkeypatch, tmp_path):
    monkeypatch.setenv("ADVSWEEP_OUTPUT", str(FORMAT_1_OUTPUT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(Path(analysis.__file__).with_name("notebooks") / f"{name}.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=300).execute()
    outputs = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output for output in outputs) == expected_figure_count
    assert any("<td>" in output.get("text/html", "") for output in outputs)


@pytest.mark.parametrize("name", ["transfer-kappa", "ensembles"])
@pytest.mark.parametrize(
    "rows",
    [
        create_outcome_rows("10", victim="s", settings={"epsilon": 0.1}, l2=0.1),
        [{"settings": {"epsilon": epsilon}, "victim": victim} for epsilon in (0.1, 0.2) for victim in "sv"],
        [{"settings": {"kappa": kappa}, "counted": False, "clean_prediction": 1} for kappa in (0.0, 5.0)],
    ],
    ids=["one-cell-without-victims", "failed-fixed-budget-attack", "no-counted-row"],
)
def test_notebook_code_runs_on_any_sweep(name, rows, monkeypatch):
    monkeypatch.setenv("ADVSWEEP_OUTPUT", str(write_results(*rows)))
    notebook = nbformat.read(Path(analysis.__file__).with_name("notebooks") / f"{name}.ipynb", as_version=4)
    source = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    variables = {}
    exec(source.replace("%matplotlib inline", ""), variables)
    assert not variables["results"].is_subset
