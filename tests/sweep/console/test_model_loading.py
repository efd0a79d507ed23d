from sweep.console import model_loading
from sweep.console.output import print_log_messages
from tests.integration.processes import wait_until


def test_terminal_names_each_model(completed_project, monkeypatch, skip_figures):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    lines = completed_project.run().stderr.splitlines()
    assert lines == [
        f"Loading model {number} of 3: {name}" for number, name in enumerate(["linear", "shifted", "copy"], 1)
    ]


def test_redirected_output_names_a_slow_model_while_it_loads(monkeypatch, capsys):
    monkeypatch.setattr(model_loading, "_REDIRECTED_OUTPUT_DELAY_SECONDS", 0.05)
    with print_log_messages(), model_loading.show_model_loading(2) as start_model:
        start_model("slow")
        assert wait_until(lambda: "Loading model 1 of 2: slow" in capsys.readouterr().err, timeout_seconds=10)
        start_model("next")
    assert capsys.readouterr().err == "Loading model 2 of 2: next\n"
