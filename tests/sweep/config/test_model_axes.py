"""A model entry with a list or glob of `weights`, or a list of `args`."""

import pytest
import torch

import analysis
from analysis.report.sections import create_sections
from attacks import InputError
from sweep.config.loader import load_config
from sweep.config.model_catalog import ModelCatalog
from tests.linear_models import create_affine_model


def expand_entry(directory, file_names, **entry):
    for name in file_names:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).touch()
    catalog = ModelCatalog(load_config({"models": {"net": {"factory": "nets.py:build", **entry}}}))
    return {name: catalog.models[name].axis_values for name in catalog.resolve_name("net")}


@pytest.fixture(autouse=True)
def change_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("file_names", "weights", "expected_models"),
    [
        (["e10.pt", "e9.pt", "best.pt"], "*.pt", {"net-best": {}, "net-e9": {"e": 9}, "net-e10": {"e": 10}}),
        (
            ["r18_epoch=2-step=7.ckpt", "r18_epoch=1-step=3.ckpt"],
            "r18*",
            {"net-r18_epoch=1-step=3": {"epoch": 1}, "net-r18_epoch=2-step=7": {"epoch": 2}},
        ),
        (["1/m.pth.tar", "2/m.pth.tar"], "*/m.pth.tar", {"net-1-m": {"checkpoint": 1}, "net-2-m": {"checkpoint": 2}}),
        ([], ["b/m.pt", "a/m.pt"], {"net-b-m": {}, "net-a-m": {}}),
        (["m[1].pt"], "m[1].pt", {"net": {}}),
    ],
)
def test_weights_axis_names_and_orders_the_models(tmp_path, file_names, weights, expected_models):
    assert list(expand_entry(tmp_path, file_names, weights=weights).items()) == list(expected_models.items())


def test_list_of_mappings_is_an_axis_and_a_list_value_is_an_argument(tmp_path):
    assert expand_entry(tmp_path, [], args={"depths": [2, 2]}) == {"net": {}}
    arguments = [{"width": 8, "depths": [2, 2]}, {"width": 16, "depths": [2, 2]}]
    assert expand_entry(tmp_path, [], args=arguments) == {"net-width=8": {"width": 8}, "net-width=16": {"width": 16}}


def test_argument_from_the_environment_is_not_in_a_model_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "s3cret")
    models = expand_entry(tmp_path, [], args=[{"name": "public"}, {"name": "private", "token": "${oc.env:HUB_TOKEN}"}])
    assert [name.partition("redacted")[0] for name in models] == ["net-name=public", "net-name=private-token="]
    assert "s3cret" not in str(models)


@pytest.mark.parametrize(
    ("entry", "expected_message"),
    [
        ({"weights": "*.pt"}, "no file matches"),
        ({"weights": []}, "empty list"),
        ({"weights": [1]}, "weights must be a path"),
        ({"args": [8, 16]}, "args: expected a mapping"),
        ({"args": [{"width": 8}, {"width": 8}]}, "defined twice"),
        ({"surrogate": {"factory": "nets.py:build", "weights": ["a.pt", "b.pt"]}}, "surrogate is one model"),
    ],
)
def test_invalid_axis_is_rejected(tmp_path, entry, expected_message):
    with pytest.raises(InputError, match=expected_message):
        expand_entry(tmp_path, [], **entry)


@pytest.mark.usefixtures("skip_figures")
def test_epochs_sort_naturally_and_give_a_curve(project):
    epochs = [1, 2, 10]
    for epoch in epochs:
        model = create_affine_model([[0, 0], [3, 4]], [0, -3.5 - epoch / 10])
        torch.save(model.state_dict(), project.directory / f"epoch{epoch}.pt")
    project.config["models"]["linear"]["weights"] = "epoch*.pt"
    project.config["attacks"] = [{"name": "minnorm"}, {"name": "fgsm", "epsilon": 0.1}]
    run = project.run("data.count=1", "cross_scoring=false")
    assert run.exit_code == 0, run.stderr

    results = analysis.load(project.output)
    names = [f"linear-epoch{epoch}" for epoch in epochs]
    assert results.victims == results.rates().source.unique().tolist() == names
    assert analysis.transfer_matrix(results, attack="fgsm")["rate"].index.tolist() == names
    assert len(results.verdicts) == len(results.examples)
    curves = analysis.compute_model_curves(results).set_index("condition")
    assert curves.loc["minnorm", "x"].tolist() == epochs
    assert curves.loc["minnorm", "value"].tolist() == pytest.approx([epoch / 50 for epoch in epochs], rel=0.01)
    assert curves.loc["robust at Linf 0.1", "value"].tolist() == [0, 0, 1]
    assert (project.output / "curve-models.png").is_file()
    assert next(section for section in create_sections(results) if section.name == "model-curves").figures
