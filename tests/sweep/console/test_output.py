"""The `sweep` logger controls what a run prints."""

import logging

import pytest

import sweep
from sweep.console.output import print_log_messages, suppress_output

logger = logging.getLogger("sweep.example")


def test_info_messages_are_printed_without_markup(capsys):
    with print_log_messages():
        logger.info("victims=[bold] :smile:")
        logging.getLogger("clusters.example").warning("no node")
    assert capsys.readouterr().out == "victims=[bold] :smile:\nno node\n"


def test_message_is_not_repeated_by_nesting_or_by_a_root_handler(capsys, caplog):
    with print_log_messages(), print_log_messages():
        logger.warning("message")
    assert capsys.readouterr().out == "message\n"
    assert not caplog.records


def test_logger_is_restored_after_an_exception():
    package_logger = logging.getLogger("sweep")
    with pytest.raises(RuntimeError), print_log_messages():
        raise RuntimeError
    assert (package_logger.level, package_logger.propagate, package_logger.handlers) == (logging.NOTSET, True, [])


def test_level_set_by_the_caller_is_respected(capsys, caplog):
    with caplog.at_level(logging.WARNING, logger="sweep"), print_log_messages():
        logger.info("hidden")
        logger.warning("shown")
    assert capsys.readouterr().out == "shown\n"


@pytest.mark.usefixtures("skip_figures")
def test_suppressed_run_prints_no_message_table_or_progress_bar(project, capsys):
    with suppress_output():
        results = sweep.run(project.save_config(), ["attacks=[fgsm]"])
    assert len(results.examples) == 10
    assert capsys.readouterr() == ("", "")
