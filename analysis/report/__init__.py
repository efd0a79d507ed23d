"""The HTML report of a sweep."""

from analysis.report.writer import ReportSummary, generate_report, write_report

__all__ = ["ReportSummary", "generate_report", "write_report"]
