"""Sweeps on models in the forms that users have."""

import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

import sweep
from attacks import InputError
from tests.linear_models import create_affine_model, create_linear_model
from tests.model_forms import MODEL_FORMS, Wrapper, create_quantized_model

pytestmark = [pytest.mark.usefixtures("skip_figures"), pytest.mark.filterwarnings("ignore")]


def run_sweep(project, models, **config):
    attacks = [{"name": "minnorm", "steps": 40}]
    data = {"source": str(project.directory / "data.npz"), "count": 1}
    defaults = {"output": str(project.output), "executor": "in_process", "data": data, "attacks": attacks}
    return sweep.run(defaults | {"sources": list(models)} | config, models=models, quiet=True)


@pytest.mark.parametrize("form", MODEL_FORMS)
def test_model_form_has_the_exact_distance(project, form):
    results = run_sweep(project, {"model": MODEL_FORMS[form]})
    assert results.examples.l2.tolist() == pytest.approx([0.1], rel=0.01)


def test_exported_model_resumes(project):
    for model in (MODEL_FORMS["exported_program"], MODEL_FORMS["exported_program"]()):
        assert len(run_sweep(project, {"model": model}).examples) == 1


def test_infinite_gradient_at_the_edge_of_the_box_is_replaced(project):
    np.savez(project.directory / "data.npz", images=np.zeros((1, 1, 1, 2), np.float32), labels=[0])
    results = run_sweep(project, {"model": Wrapper(lambda model, images: model(images.sqrt()))})
    assert results.examples.status.tolist() == ["success"]


def test_quantized_victims_are_loaded_and_distinguished(project):
    quantized_model = create_quantized_model(1)
    torch.save(quantized_model.state_dict(), project.directory / "quantized.pt")
    models = {
        "source": create_linear_model(),
        "instance": create_quantized_model(0),
        "loaded": {"factory": create_quantized_model, "weights": project.directory / "quantized.pt"},
    }
    for _ in range(2):
        results = run_sweep(project, models, sources=["source"], victims=["instance", "loaded"])
    images = torch.from_numpy(np.stack(results.images(results.examples.example_id)))
    margins = results.verdicts.set_index("victim").margin
    assert margins["loaded"] == quantized_model(images).diff().item()
    assert margins["instance"] == models["instance"](images).diff().item() != margins["loaded"]
    with pytest.raises(InputError, match="no gradient"):
        run_sweep(project, {"instance": models["instance"]})


def test_fx_quantized_victim_is_scored_and_resumes(project):
    def create_victim():
        images = torch.linspace(0, 1, 64).view(32, 1, 1, 2)
        model = quantize_fx.prepare_fx(create_linear_model().eval(), get_default_qconfig_mapping(), (images,))
        model(images)
        return quantize_fx.convert_fx(model)

    for victim in (create_victim(), create_victim):
        models = {"source": create_linear_model(), "victim": victim}
        results = run_sweep(project, models, sources=["source"], victims=["victim"])
    assert results.verdicts.set_index("victim").margin["victim"] == pytest.approx(0, abs=0.1)


def test_class_count_mismatch_names_background_class(project):
    padded_model = Wrapper(lambda model, images: nn.functional.pad(model(images), (1, 0), value=-9))
    with pytest.raises(InputError, match="If padded has a background class, set `background_class`"):
        run_sweep(project, {"plain": create_linear_model(), "padded": padded_model})
    results = run_sweep(project, {"padded": {"factory": padded_model, "background_class": 0}})
    assert results.examples.l2.tolist() == pytest.approx([0.1], rel=0.01)


def test_shifted_predictions_name_background_class(project):
    labels = np.arange(12) % 3
    np.savez(project.directory / "data.npz", images=np.eye(3, dtype=np.float32)[labels], labels=labels)
    model = create_affine_model(torch.eye(4, 3).roll(1, 0), torch.zeros(4))
    with pytest.raises(InputError, match=r"label plus 1 for 12 of 12.*background_class"):
        run_sweep(project, {"model": model}, data={"source": str(project.directory / "data.npz")})


def sleep_forever(*arguments):
    time.sleep(1000)


@pytest.mark.parametrize("factory", [Wrapper(sleep_forever), sleep_forever], ids=["forward", "factory"])
def test_hanging_model_is_reported_before_the_sweep_starts(project, factory):
    with pytest.raises(InputError, match=r"model slow: .*timed out.*test_model_forms.py.*`timeout`"):
        run_sweep(project, {"slow": {"factory": factory, "timeout": 0.3}})
    assert not project.output.exists()
