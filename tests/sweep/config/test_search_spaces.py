import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweep import InputError
from sweep.config.loader import load_config
from sweep.config.search_spaces import Sampler, expand_ranges
from sweep.config.settings import parse_sweep_config


def parse_config(attack_settings, *overrides, **values):
    config = {"data": "mnist", "sources": ["mnist-cw-a"], "attacks": [attack_settings], **values}
    return parse_sweep_config(load_config(config, overrides))


def list_values(config, *names):
    return [tuple(getattr(attack, name) for name in names) for attack in config.attacks]


@pytest.mark.parametrize(
    ("space", "value_type", "expected_values"),
    [
        ({"range": [0, 0.5], "step": 0.1}, float, [0.0, 0.1, 0.2, 0.3, 0.4, 0.5]),
        ({"range": [0.1, 0.35], "step": 0.1}, float, [0.1, 0.2, 0.3]),
        ({"range": [3, 1]}, int, [3, 2, 1]),
        ({"linspace": [0.1, 0.7], "count": 4}, float, [0.1, 0.3, 0.5, 0.7]),
        ({"linspace": [1, 3], "count": 8}, int, [1, 2, 3]),
        ({"linspace": [0, 1], "count": 3}, object, [0, 0.5, 1]),
        ({"logspace": [1e-4, 0.1], "count": 4}, float, [1e-4, 1e-3, 1e-2, 0.1]),
        ({"logspace": ["1/255", "16/255"], "count": 5}, float, [1 / 255, 2 / 255, 4 / 255, 8 / 255, 16 / 255]),
        ({"logspace": [1.0, 10.0], "count": 3}, float, [1.0, 3.16228, 10.0]),
        ({"logspace": [10, 1e3], "count": 5}, int, [10, 32, 100, 316, 1000]),
        ([0, {"logspace": [0.01, 0.1], "count": 2}], float, [0, 0.01, 0.1]),
        ({"range": 3, "other": 1}, object, {"range": 3, "other": 1}),
        ({"range": [1, 3]}, dict[str, list], {"range": [1, 3]}),
    ],
)
def test_range_values_equal_their_literals(space, value_type, expected_values):
    assert repr(expand_ranges(space, [value_type])) == repr(expected_values)


@given(st.integers(1, 20), st.integers(1, 30), st.sampled_from([10, 100, 255, 1000, 65535]), st.booleans())
def test_ranges_of_fractions_do_not_drift(step, count, denominator, is_text):
    stop, step_value = (f"{value}/{denominator}" if is_text else value / denominator for value in (step * count, step))
    expected_values = [step * index / denominator for index in range(count + 1)]
    assert expand_ranges({"range": [0, stop], "step": step_value}, [float]) == expected_values
    assert expand_ranges({"linspace": [0, stop], "count": count + 1}, [float]) == expected_values


def test_samples_follow_their_distributions_and_are_independent():
    sampler = Sampler(2000, seed=0)
    linear_values = np.array(sampler.draw_values("a", {"uniform": [1000, 1000.01]}, [float]))
    log_values = np.array(sampler.draw_values("b", {"loguniform": [1e-6, 1]}, [float]))
    for quantiles in ((linear_values - 1000) * 100, np.log(log_values) / math.log(1e-6)):
        # The Kolmogorov-Smirnov bound at a significance of 0.001.
        assert np.abs(np.sort(quantiles) - np.linspace(0, 1, 2000)).max() < 1.95 / math.sqrt(2000)
    assert abs(np.corrcoef(linear_values, np.log(log_values))[0, 1]) < 0.08
    counts = Counter(sampler.draw_values("c", {"uniform": [1, 4]}, [int]))
    assert sorted(counts) == [1, 2, 3, 4]
    assert min(counts.values()) > 430


def test_samples_are_joint_and_survive_changes_of_the_config():
    entry = {"name": "pgd", "epsilon": 0.3, "step_size": {"loguniform": [1e-3, 0.1]}, "steps": {"uniform": [5, 50]}}
    samples = list_values(parse_config(entry, num_samples=3), "step_size", "steps")
    # Stored cells are found again only while these values stay the same.
    assert samples == [(0.0138972, 31), (0.00479418, 25), (0.0330307, 28)]
    assert list_values(parse_config(entry, num_samples=8), "step_size", "steps")[:3] == samples
    extended_config = parse_config(dict(reversed(entry.items())), "attacks.0.epsilon=[0.1,0.3]", num_samples=3)
    assert list_values(extended_config, "step_size", "steps") == samples * 2
    assert list_values(parse_config(entry, num_samples=3, sample_seed=1), "step_size", "steps") != samples


def test_ranges_apply_to_shared_settings_seeds_and_recipes():
    model = {"factory": "sweep.nets:create_model", "train": {"seed": {"range": [0, 1]}}}
    epsilon = {"range": ["2/255", "4/255"], "step": "2/255"}
    config = parse_config("pgd", epsilon=epsilon, seed={"range": [1, 3]}, models={"net": model})
    assert list_values(config, "epsilon") == [(2 / 255,), (4 / 255,)]
    assert config.seeds == [1, 2, 3]
    assert list(config.model_catalog.models)[:2] == ["net-seed0", "net-seed1"]


@pytest.mark.parametrize("original_value", [5, [5, 6], {"range": [0, 8], "step": 4}, "${seed}"])
@pytest.mark.parametrize("value", ["{range: [1, 2]}", "[1,2]"])
def test_override_replaces_the_previous_value(original_value, value):
    for override in (f"attacks.0.kappa={value}", f"attacks.0={{kappa: {value}}}"):
        config = parse_config({"name": "minnorm", "kappa": original_value}, override, seed=[3, 4])
        assert (list_values(config, "kappa"), config.seeds) == ([(1,), (2,)], [3, 4])


@pytest.mark.parametrize(
    ("original_value", "override", "expected_value"),
    [
        ({"width": 4, "range": [0, 255]}, "args={range: [0, 1]}", {"width": 4, "range": [0, 1]}),
        ({"range": [0, 8], "step": 4}, "args={step: 2}", {"range": [0, 8], "step": 2}),
        (None, "args.depths=[1,2]", {"depths": [1, 2]}),
        ("auto", "args.layers={count: 2}", {"layers": {"count": 2}}),
    ],
)
def test_other_overrides_are_merged(original_value, override, expected_value):
    assert load_config({"args": original_value}, [override]).values["args"] == expected_value


def test_mapping_without_spaces_gets_a_hint():
    with pytest.raises(InputError, match="put a space after each colon"):
        parse_config("minnorm", "seed={range:[0,3]}")


def test_search_spaces_of_tune_equal_their_mappings():
    from ray import tune

    for domain, space in [
        (tune.uniform(1, 9), {"uniform": [1, 9]}),
        (tune.loguniform(0.1, 9), {"loguniform": [0.1, 9]}),
        (tune.quniform(0.2, 1, 0.1), {"uniform": [0.2, 1], "step": 0.1}),
        (tune.randint(1, 4), {"uniform": [1, 3], "step": 1}),
        (tune.lograndint(1, 100), {"loguniform": [1, 99], "step": 1}),
        (tune.choice([1, 5]), {"choice": [1, 5]}),
    ]:
        first, second = (parse_config({"name": "minnorm", "kappa": value}, num_samples=9) for value in (domain, space))
        assert (first.attacks, first.redacted_values) == (second.attacks, second.redacted_values)
    assert list_values(parse_config({"name": "minnorm", "kappa": tune.grid_search([1, 2])}), "kappa") == [(1,), (2,)]
    with pytest.raises(InputError, match="got a Float with a Normal sampler"):
        parse_config({"name": "minnorm", "kappa": tune.randn()}, num_samples=2)


@pytest.mark.parametrize(
    ("space", "sample_count", "message"),
    [
        ({"uniform": [1, 9]}, None, "attacks.0: steps: a sampled setting requires the top-level key num_samples"),
        (5, 3, "num_samples has no effect"),
        ({"uniform": [9, 1]}, 3, "lower bound below its upper bound"),
        ({"uniform": [1.5, 9]}, 3, "of an integer setting must be integers"),
        ({"loguniform": [0, 9]}, 3, "bounds of loguniform must be above 0"),
        ([1, {"uniform": [1, 9]}], 3, "uniform must be the whole value"),
        ({"uniform": [1, 9], "step": 10}, 3, "step must not exceed the distance between the bounds"),
        ({"choice": []}, 3, "one or more values"),
        ({"range": [1, 9], "count": 3}, None, "unknown key 'count'"),
        ({"range": [1, 9], "step": 0}, None, "step must be above 0"),
        ({"range": [1, 9], "step": 1.5}, None, "steps must be an integer, got 2.5"),
        ({"range": [0.1, 0.3]}, None, "the default step is 1"),
        ({"range": [1, 1e12]}, None, "more than 100,000 values"),
        ({"range": [1, "1/0"]}, None, "only finite numbers"),
        ({"range": [1, 9, 2]}, None, "a list of two numbers"),
        ({"linspace": [1, 9]}, None, "requires count"),
    ],
)
def test_invalid_search_space_is_rejected(space, sample_count, message):
    with pytest.raises(InputError, match=message):
        parse_config({"name": "pgd", "epsilon": 0.1, "steps": space}, num_samples=sample_count)


def test_raising_the_sample_count_reuses_the_stored_rows(project, skip_figures):
    project.config["attacks"] = [{"name": "ifgm", "epsilon": {"uniform": [0.01, 0.2]}}]
    assert project.run("num_samples=2").exit_code == 0
    assert "3 cells, 30 rows: 20 already stored" in project.run("num_samples=3").stdout
