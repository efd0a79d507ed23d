"""Digests of user code that uses advsweep's classes do not depend on advsweep's internal names."""

import inspect
import sys
from dataclasses import dataclass
from types import ModuleType

import pytest
import torch
from torch import nn

import attacks
from attacks import PGD, Classifier, Ensemble
from sweep.user_code.attack_loader import compare_with_stored_attack, load_attack
from sweep.user_code.code_digest import public_interface
from sweep.user_code.code_digest.object_graph import ObjectGraph
from sweep.user_code.code_digest.record import create_code_record

SUBCLASS_SOURCE = """
from dataclasses import InitVar, dataclass
from attacks import PGD

def get_scale():
    return 1

@dataclass(frozen=True, kw_only=True)
class UserPGD(PGD):
    steps: int = 3
    extra: InitVar[float] = 1.0

    def __post_init__(self, extra):
        get_scale()
"""


@pytest.fixture
def compute_digests(tmp_path):
    def compute_object_digests(root):
        graph = ObjectGraph(tmp_path)
        record = create_code_record(graph.collect_entries(root), graph.library_names)
        return record.digest, record.attributes_digest

    return compute_object_digests


@pytest.fixture
def load_subclass(tmp_path):
    def load_attack_source(source=SUBCLASS_SOURCE):
        (tmp_path / "user_attack.py").write_text(source)
        return load_attack("user_attack.py:UserPGD", tmp_path)

    return load_attack_source


def create_ensemble():
    return Ensemble([Classifier(torch.abs, mean=0.5, std=2, size=3), Classifier(torch.neg, draws=2)], [1, 3], "logits")


def test_digest_of_an_ensemble_equals_the_released_value(compute_digests):
    _, attributes_digest = compute_digests(create_ensemble())
    assert attributes_digest == "a4a3545c403c51db06a3351a"


@pytest.mark.parametrize("module_class", [Classifier, Ensemble])
def test_new_internal_attributes_do_not_change_the_digest(module_class, compute_digests, monkeypatch, request):
    expected_digests = compute_digests(create_ensemble())
    original_constructor = module_class.__init__

    def initialize_with_internal_state(self, *arguments, **keywords):
        original_constructor(self, *arguments, **keywords)
        self.cache_size = 1
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    monkeypatch.setattr(module_class, "__init__", initialize_with_internal_state)
    public_interface._find_internal_names.cache_clear()
    request.addfinalizer(public_interface._find_internal_names.cache_clear)
    assert compute_digests(create_ensemble()) == expected_digests


@pytest.mark.parametrize(
    ("module_class", "base_arguments", "alternative_arguments"),
    [
        (
            Classifier,
            {"model": torch.abs, "mean": 0, "preprocess": torch.round},
            {
                "model": torch.neg,
                "mean": 0.5,
                "std": 2,
                "size": 3,
                "draws": 2,
                "preprocess": torch.floor,
                "preprocess_args": {"decimals": 1},
                "surrogate": torch.tanh,
                "logits_key": 1,
                "background_class": 0,
            },
        ),
        (
            Ensemble,
            {"members": [torch.abs, torch.neg]},
            {"members": [torch.abs, torch.exp], "weights": [1, 2], "fusion": "every"},
        ),
    ],
)
def test_every_constructor_parameter_changes_the_digest(
    module_class, base_arguments, alternative_arguments, compute_digests
):
    """A new parameter must be added to `get_module_state`, which omits the attributes that it does not list."""
    assert alternative_arguments.keys() == inspect.signature(module_class).parameters.keys() - {"timeout"}
    base_digests = compute_digests(module_class(**base_arguments))
    for name, value in alternative_arguments.items():
        assert compute_digests(module_class(**base_arguments | {name: value})) != base_digests, name


@pytest.mark.parametrize("value", [1, nn.Identity(), nn.Buffer(torch.ones(1)), nn.Parameter(torch.ones(1))])
def test_user_attribute_of_an_ensemble_changes_the_digest(value, compute_digests):
    ensemble = create_ensemble()
    ensemble.user_attribute = value
    assert compute_digests(ensemble) != compute_digests(create_ensemble())


def test_renaming_and_moving_a_public_definition_does_not_change_the_digest(compute_digests, monkeypatch):
    expected_digests = compute_digests(attacks.judge)
    monkeypatch.setattr(attacks.judge, "__qualname__", "renamed_function")
    monkeypatch.setattr(attacks.judge, "__module__", "attacks.moved_module")
    assert compute_digests(attacks.judge) == expected_digests


def test_internal_classes_with_the_same_name_have_different_digests(compute_digests, monkeypatch):
    classes = []
    for module_name in ("attacks.first", "attacks.second"):
        module = ModuleType(module_name)
        module.Projection = type("Projection", (), {"__module__": module_name})
        monkeypatch.setitem(sys.modules, module_name, module)
        classes.append(module.Projection)
    assert compute_digests(classes[0]) != compute_digests(classes[1])


def test_built_in_attack_is_identified_by_its_settings_only(compute_digests):
    attack = PGD(epsilon=0.1)
    vars(attack)["cached_value"] = 1
    assert compute_digests(attack) == compute_digests(PGD(epsilon=0.1)) != compute_digests(PGD(epsilon=0.2))


def test_inherited_settings_do_not_change_the_revision_of_a_subclass(load_subclass, monkeypatch):
    expected_revision = load_subclass().revision

    @dataclass(frozen=True, kw_only=True)
    class Extension:
        new_setting: int = 0

    reordered_fields = dict(reversed((PGD.__dataclass_fields__ | Extension.__dataclass_fields__).items()))
    monkeypatch.setattr(PGD, "__dataclass_fields__", reordered_fields)
    assert load_subclass().revision == expected_revision


@pytest.mark.parametrize(
    ("old_text", "new_text"),
    [("int = 3", "int = 4"), ("= 1.0", "= 2.0"), ("return 1", "return 2"), ("PGD\n", "IFGM as PGD\n")],
)
def test_edit_to_a_subclass_changes_its_revision(load_subclass, old_text, new_text):
    assert load_subclass(SUBCLASS_SOURCE.replace(old_text, new_text)).revision != load_subclass().revision


@pytest.fixture
def record_with_generated_methods(load_subclass, monkeypatch):
    """The record of the subclass as earlier releases computed it."""
    with monkeypatch.context() as patch:
        patch.setattr(public_interface, "find_generated_methods", lambda cls: [])
        return load_subclass().code_record


def test_record_with_generated_methods_matches_the_unchanged_subclass(load_subclass, record_with_generated_methods):
    attack_class = load_subclass()
    assert attack_class.code_record.code.digest != record_with_generated_methods.code.digest
    assert compare_with_stored_attack(attack_class, 1, record_with_generated_methods) == (None, None)


@pytest.mark.parametrize(("old_text", "new_text"), [("= 1.0", "= 2.0"), ("return 1", "return 2")])
def test_record_with_generated_methods_detects_an_edit(
    load_subclass, record_with_generated_methods, old_text, new_text
):
    attack_class = load_subclass(SUBCLASS_SOURCE.replace(old_text, new_text))
    change, _ = compare_with_stored_attack(attack_class, 1, record_with_generated_methods)
    assert "its code differs" in change
