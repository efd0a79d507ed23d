"""Loading of several runs together."""

import pytest

import analysis
from tests.analysis.synthetic_results import create_group_values, create_outcome_rows, write_results


def test_shared_example_is_counted_once():
    first_output = write_results(*create_outcome_rows("110"))
    second_output = write_results(*create_outcome_rows("1100"), *create_outcome_rows("1", victim="w"))
    results = analysis.load(first_output, second_output)
    assert results.rates()[["victim", "fooled", "counted"]].values.tolist() == [["v", 2, 4], ["w", 1, 1]]
    assert (len(results.examples), len(results.verdicts)) == (4, 5)


def test_model_name_with_different_digests_is_rejected():
    other_output = write_results({}, groups={"v": create_group_values("v", digest="other")})
    with pytest.raises(analysis.ResultsError, match="the model v differs"):
        analysis.load(write_results({}), other_output)


def test_format_1_runs_with_equal_identifiers_and_different_outcomes_are_rejected():
    outputs = [write_results(*create_outcome_rows(pattern)) for pattern in ("0" * 10, "1" * 10)]
    for ordered_outputs in (outputs, outputs[::-1]):
        with pytest.raises(analysis.ResultsError, match="differ by 10 of 10 shared rows"):
            analysis.load(*ordered_outputs)


def test_marginal_disagreement_gives_same_rates_in_either_order():
    outputs = [write_results(*create_outcome_rows(pattern)) for pattern in ("1100", "1110")]
    assert analysis.load(*outputs).rates().equals(analysis.load(*outputs[::-1]).rates())
