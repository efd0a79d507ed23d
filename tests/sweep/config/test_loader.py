"""Loading of config files and overrides."""

import codecs

import pytest

from sweep.config.loader import load_config


@pytest.mark.parametrize(
    "encode_text",
    [lambda text: codecs.BOM_UTF8 + text.encode(), lambda text: text.encode("utf-16")],
    ids=["utf-8-bom", "utf-16"],
)
def test_windows_encodings_and_line_endings_are_accepted(project, encode_text):
    expected_values = load_config(project.save_config()).values
    config_path = project.directory / "sweep.yaml"
    config_path.write_bytes(encode_text(config_path.read_text().replace("\n", "\r\n")))
    assert load_config(config_path).values == expected_values


def test_redacted_values_exclude_environment_variables(project, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "s3cret")
    raw_config = load_config(project.save_config(), ["models.linear.args={token: '${oc.env:HUB_TOKEN}'}"])
    assert "s3cret" in str(raw_config.values)
    assert "s3cret" not in str(raw_config.redacted_values)
