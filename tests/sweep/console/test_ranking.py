from typer.testing import CliRunner

from sweep.cli import main
from tests.analysis.synthetic_results import create_kappa_rows, write_results


def test_command_prints_the_order_and_whether_it_is_confirmed():
    rows = create_kappa_rows(1, "0" * 40) + create_kappa_rows(2, "1" * 40) + create_kappa_rows(3, "1" * 40)
    output = str(write_results(*rows))
    stdout = CliRunner().invoke(main, ["rank", output, "--top", "2"], catch_exceptions=False).stdout
    assert stdout.index("kappa 2") < stdout.index("kappa 3")
    assert "Showing 2 of 3 cells" in stdout
    assert "Not confirmed: the winner beats 1 of the 2 other cells" in stdout
    assert "The first 2 cells tie on the selection images" in stdout
    assert "*" not in stdout
    assert "threat models" not in stdout
    assert "Confirmed: the winner" in CliRunner().invoke(main, ["rank", output, "kappa=[1,2]"]).stdout
    assert CliRunner().invoke(main, ["rank", output, "--metric", "speed"]).exit_code == 2


def test_white_box_cells_and_different_threat_models_are_marked():
    rows = create_kappa_rows(1, "0" * 40, source="s") + create_kappa_rows(2, "1" * 40, source="v", norm="l1")
    stdout = CliRunner().invoke(main, ["rank", str(write_results(*rows)), "--victim", "v"]).stdout
    assert [")*" in line for line in stdout.splitlines() if "kappa" in line] == [True, False]
    assert "The cells differ in norm, so" in stdout
    assert " tie " not in stdout
