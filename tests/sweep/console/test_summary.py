"""The tables at the end of a run."""

import pytest


@pytest.mark.parametrize(
    "expected_text",
    ["50.0 [21.5,  78.5]", "the clean image: copy 2, linear 2", "count as failures, at kappa 10"],
    ids=["rate_with_interval", "excluded_rows", "unreached_kappa"],
)
def test_summary_reports_rates_exclusions_and_failures(reference_run, expected_text):
    _, stdout = reference_run
    assert expected_text in stdout
