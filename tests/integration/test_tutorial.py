"""The commands and code of docs/own-model.md run as written, with the in-process executor."""

import re
import runpy
import shlex
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import analysis
from sweep.cli import main

TUTORIAL_PATH = Path(__file__).parents[2] / "docs" / "own-model.md"
CLASS_NAMES = ("cat", "dog")
LABELS = np.repeat([0, 1], 15)


def read_code_blocks(*languages):
    blocks = re.findall(r"```(\w+)\n(.*?)```", TUTORIAL_PATH.read_text(), re.DOTALL)
    return [code for language, code in blocks if language in languages]


def write_images(directory):
    """Write noise images whose brightness depends on the class, and return their pixels in NHWC layout."""
    noise = np.random.default_rng(0).integers(100, size=(len(LABELS), 32, 32, 3), dtype=np.uint8)
    pixels = noise + np.uint8([60, 100])[LABELS, None, None, None]
    for index, (image, label) in enumerate(zip(pixels, LABELS, strict=True)):
        class_directory = directory / "photos" / CLASS_NAMES[label]
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(class_directory / f"{index}.png")
    return pixels


def write_checkpoint(directory, pixels):
    build_model = runpy.run_path(str(directory / "nets.py"))["build_model"]
    torch.manual_seed(0)
    model = build_model(len(CLASS_NAMES))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    normalized_images = (torch.tensor(pixels).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    for _ in range(20):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(normalized_images), torch.tensor(LABELS)).backward()
        optimizer.step()
    torch.save({"state_dict": model.state_dict(), "optimizer": optimizer.state_dict()}, directory / "checkpoint.pt")


@pytest.fixture(scope="module")
def tutorial_directory(tmp_path_factory):
    """A directory with the tutorial's files, in which its shell commands have been run."""
    directory = tmp_path_factory.mktemp("tutorial")
    for code in read_code_blocks("python", "yaml"):
        file_name = code.splitlines()[0].removeprefix("# ")
        (directory / file_name).write_text(code)
    write_checkpoint(directory, write_images(directory))
    for command in read_code_blocks("sh")[0].splitlines():
        arguments = shlex.split(command)[1:]
        if arguments[0] == "run":
            arguments.append("executor=in_process")
        with chdir(directory):
            result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
    return directory


def test_commands_write_the_results_curve_and_report(tutorial_directory):
    output_directory = tutorial_directory / "runs/mine"
    assert (output_directory / "curve.png").exists()
    assert (output_directory / "report.html").exists()
    rates = analysis.load(output_directory).rates()
    assert rates[["counted", "fooled"]].values.tolist() == [[20, 20], [20, 20], [20, 0], [20, 0], [20, 20]]


def test_notebook_code_reuses_the_stored_rows(tutorial_directory):
    process = subprocess.run([sys.executable, "notebook.py"], cwd=tutorial_directory, capture_output=True, text=True)
    assert "100 already stored" in process.stdout, process.stderr
    assert "robust" in process.stdout
