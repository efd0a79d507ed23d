"""Metadata of the attacked models."""

import analysis
from tests.analysis.synthetic_results import create_results


def test_sources_include_only_varying_training_settings():
    metadata = {
        name: {"logit_size": logit_size, "recipe": {"temperature": logit_size / 2, "epochs": 3}}
        for name, logit_size in {"distilled": 200.0, "undefended": 2.0, "unused": 4.0}.items()
    }
    results = create_results({"source": "distilled"}, {"source": "undefended"}, described=metadata)
    assert analysis.sources(results).to_dict("list") == {
        "source": ["undefended", "distilled"],
        "logit_size": [2, 200],
        "train_temperature": [1, 100],
    }
