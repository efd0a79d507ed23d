"""`python -m tests.benchmarks gpu` at a tiny size on the CPU, so that it works on the first attempt on a GPU."""

import os
import subprocess
import sys
from pathlib import Path

from tests.benchmarks import gpu

# One row of each kind. The others differ in their model, and ResNet-50 is too slow on a CPU.
CHECK_NAMES = ("curve", "transfer-resnet18", "maxmargin", "step-minnorm-mnist-cw-a", "sweep-mnist")


def test_gpu_check_prints_one_complete_table():
    command = [sys.executable, "-m", "tests.benchmarks", "gpu", "--device=cpu", "--tiny", "--checks", *CHECK_NAMES]
    environment = os.environ | {"LOKY_MAX_CPU_COUNT": "1"}
    process = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.count("| Check |") == 1
    assert process.stdout.count("\n| ") == 2 + len(CHECK_NAMES)
    for expected_text in ("foolbox C&W", "`transfer`", "`maxmargin`", "`minnorm` step", "162 rows in float32"):
        assert expected_text in process.stdout


def test_gpu_check_continues_after_a_failure(monkeypatch, capsys):
    # The worker process imports the module again, and so raises KeyError for this name.
    monkeypatch.setitem(gpu.CHECKS, "missing", gpu.CHECKS["curve"])
    assert gpu.run_gpu_check("cpu", True, ["missing", "step-minnorm-mnist-cw-a"]) == 1
    failed_row, next_row = capsys.readouterr().out.splitlines()[-2:]
    assert "FAILED" in failed_row
    assert "times the pass" in next_row
