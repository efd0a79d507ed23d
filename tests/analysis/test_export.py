"""The export command, on stored format 1 results."""

import numpy as np
import pandas as pd
import torch
from PIL import Image

from tests.analysis.commands import invoke_command
from tests.analysis.stored_outputs import FORMAT_1_OUTPUT
from tests.bundled_models import load_bundled_model


def test_png_files_reproduce_stored_predictions(tmp_path):
    assert invoke_command("export", FORMAT_1_OUTPUT, tmp_path).exit_code == 0
    index_table = pd.read_csv(tmp_path / "index.csv")
    assert len(index_table) == 212
    assert index_table["file"].isna().equals(index_table["l2"].isna())
    assert len(list(tmp_path.glob("clean/*.png"))) == 8

    index_table = index_table.dropna(subset="file")
    pixels = np.stack([Image.open(tmp_path / name) for name in index_table["file"]])
    images = torch.tensor(pixels).unsqueeze(1) / 255
    for victim in ("mnist-cw-a", "mnist-madry-b"):
        predictions = load_bundled_model(victim)(images).argmax(1)
        assert predictions.tolist() == index_table[f"prediction:{victim}"].tolist()


def test_non_empty_destination_is_rejected(tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "new or empty directory" in invoke_command("export", FORMAT_1_OUTPUT, tmp_path).stderr


def test_array_reproduces_stored_predictions(tmp_path):
    filters = ["source=mnist-cw-a", "epsilon=3/10"]
    assert invoke_command("export", FORMAT_1_OUTPUT, tmp_path, "--format", "npy", *filters).exit_code == 0
    array = np.load(tmp_path / "attack.npy")
    index_table = pd.read_csv(tmp_path / "index.csv")
    assert (array.shape, array.dtype) == ((8, 784), np.float32)
    assert index_table["index"].tolist() == list(range(8))
    predictions = load_bundled_model("mnist-cw-a")(torch.tensor(array).view(8, 1, 28, 28)).argmax(1)
    assert predictions.tolist() == index_table["prediction:mnist-cw-a"].tolist()


def test_array_export_rejects_several_cells(tmp_path):
    assert "requires one cell" in invoke_command("export", FORMAT_1_OUTPUT, tmp_path, "--format", "npy").stderr
