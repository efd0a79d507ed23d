import os
import signal

import pytest

from clusters.environment import interrupt_on_termination, override_environment


@pytest.fixture(autouse=True)
def set_initial_variables(monkeypatch):
    monkeypatch.setenv("ADVSWEEP_TEST_REPLACED", "original")
    monkeypatch.setenv("ADVSWEEP_TEST_REMOVED", "original")


def test_variables_are_set_and_removed_inside_the_block():
    with override_environment({"ADVSWEEP_TEST_REPLACED": "new", "ADVSWEEP_TEST_REMOVED": None}):
        assert os.environ["ADVSWEEP_TEST_REPLACED"] == "new"
        assert "ADVSWEEP_TEST_REMOVED" not in os.environ


def test_whole_environment_is_restored_after_an_exception():
    expected_environment = dict(os.environ)
    variables = {"ADVSWEEP_TEST_REPLACED": "new", "ADVSWEEP_TEST_REMOVED": None}
    with pytest.raises(RuntimeError), override_environment(variables):
        os.environ["ADVSWEEP_TEST_ADDED"] = "new"
        raise RuntimeError
    assert dict(os.environ) == expected_environment


def test_repeated_termination_signal_does_not_interrupt_the_clean_up():
    original_handler = signal.getsignal(signal.SIGTERM)
    interrupt_count = 0
    try:
        interrupt_on_termination()
        for _ in range(3):
            try:
                signal.raise_signal(signal.SIGTERM)
            except KeyboardInterrupt:
                interrupt_count += 1
    finally:
        signal.signal(signal.SIGTERM, original_handler)
    assert interrupt_count == 1
