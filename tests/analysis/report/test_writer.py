"""The report page."""

from analysis.report import generate_report, write_report
from analysis.storage.progress import Progress
from tests.analysis.commands import invoke_command
from tests.analysis.synthetic_results import create_outcome_rows, create_results, write_results

UNFINISHED_PLAN = {"targets": 2, "rows_when_done": 5, "victims": ["v", "w"]}


def test_page_states_missing_row_and_verdict_counts():
    directory = write_results(*create_outcome_rows("110"), planned=UNFINISHED_PLAN)
    assert invoke_command("report", directory).exit_code == 0
    page = " ".join((directory / "report.html").read_text().split())
    assert "Unfinished: 3 of 5 rows are stored, and they lack 3 verdicts" in page


def test_summary_contains_findings_and_progress(monkeypatch):
    monkeypatch.setattr("analysis.report.writer.create_sections", lambda results: [])
    summary = generate_report(create_results({}, {"error": True, "counted": False}, planned=UNFINISHED_PLAN))
    assert summary.findings["kind"].tolist() == ["errors"]
    assert summary.progress == Progress(row_count=2, verdict_count=2, missing_row_count=3, missing_verdict_count=2)


def test_page_shows_escaped_paper_and_only_matched_published_rows():
    table = "label, victim, kappa, success\nmatched, v, 0, 80\nnot run, v, 7, 1"
    config = {"published": {"paper": "<b>A paper</b>", "table": table}}
    results = create_results(*create_outcome_rows("10", l2=2.0), config=config)
    write_report(results)
    page = results.output_directory.read_file("report.html").decode()
    assert "were not measured here. They are from &lt;b&gt;A paper" in page
    assert "<td>matched" in page
    assert "<td>not run" not in page
