"""What does and does not change the digest of user code."""

import importlib

import pytest

from attacks import InputError
from sweep.user_code.attack_loader import load_attack
from sweep.user_code.importer import unload_user_modules_on_exit

HEADER = """
import argparse, enum, functools, logging, pathlib, re
import pandas as pd, pydantic, torch
from omegaconf import OmegaConf
"""
FOOTER = """
def attack(model, images, labels, targets):
    return images + get_value()
"""


def load_attack_source(directory, source):
    (directory / "user_attack.py").write_text(HEADER + source + FOOTER)
    return load_attack("user_attack.py:attack", directory)


def compute_revision(directory, template, number):
    return load_attack_source(directory, template.replace("NUMBER", str(number))).revision


def create_global_source(expression, read_expression="VALUE"):
    return f"VALUE = {expression}\ndef get_value():\n    return {read_expression}"


@pytest.mark.parametrize(
    "template",
    [
        create_global_source("OmegaConf.create({'a': NUMBER})"),
        create_global_source("pd.Series([NUMBER])"),
        create_global_source("re.compile('NUMBER')"),
        create_global_source("pathlib.Path('/runs/NUMBER/best.pt')"),
        create_global_source("functools.partial(max, NUMBER)"),
        create_global_source("torch.tensor([NUMBER])"),
        create_global_source("argparse.Namespace(size=NUMBER)", "VALUE.size"),
        "class Settings(pydantic.BaseModel):\n    size: int = NUMBER\ndef get_value():\n    return Settings().size",
        "@functools.cache\ndef get_value():\n    return NUMBER",
        "@torch.no_grad()\ndef get_value():\n    return NUMBER",
        "def get_a():\n    return NUMBER\ndef get_value(name='a'):\n    return globals()['get_' + name]()",
        "class Stages:\n    stage_a = NUMBER\ndef get_value(name='a'):\n    return getattr(Stages, f'stage_{name}')",
    ],
)
def test_reachable_value_changes_the_revision(tmp_path, template):
    revision = compute_revision(tmp_path, template, 1)
    assert compute_revision(tmp_path, template, 1) == revision
    assert compute_revision(tmp_path, template, 2) != revision


@pytest.mark.parametrize(
    "template",
    [
        create_global_source("argparse.Namespace(size=1, image_count=NUMBER)", "VALUE.size"),
        create_global_source("OmegaConf.create({'model': {'size': 1}, 'image_count': NUMBER}).model"),
        "class Stages:\n    unused = NUMBER\ndef get_value(name='relu'):\n"
        "    return getattr(torch, name), getattr(Stages, 'absent', None)",
        "logging.getLogger('unrelated.NUMBER')\n" + create_global_source("logging.getLogger('user_attack')"),
    ],
)
def test_unreachable_value_does_not_change_the_revision(tmp_path, template):
    assert compute_revision(tmp_path, template, 1) == compute_revision(tmp_path, template, 2)


def test_path_inside_a_moved_project_does_not_change_the_revision(tmp_path_factory):
    source = create_global_source("pathlib.Path(__file__).with_name('surrogate.pt')")
    assert len({load_attack_source(tmp_path_factory.mktemp("project"), source).revision for _ in range(2)}) == 1


def test_constant_that_differs_from_its_file_is_rejected(tmp_path, monkeypatch):
    (tmp_path / "deferred_settings.py").write_text("SIZE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    with unload_user_modules_on_exit():
        importlib.import_module("deferred_settings").SIZE = 2
        with pytest.raises(InputError, match=r"SIZE in the loaded module differs.*deferred_settings\.py"):
            load_attack_source(
                tmp_path, "def get_value():\n    import deferred_settings\n    return deferred_settings.SIZE"
            )
