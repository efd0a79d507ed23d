"""Short model names."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from analysis.metrics.short_names import ShortNames

NAME_STRATEGY = st.builds(
    lambda *parts: "".join(parts),
    st.sampled_from(["", "timm/", "torchvision/", "x" * 20]),
    st.sampled_from(["resnet18", "resnet50"]),
    st.sampled_from(["", ".a1", ".tv", "y" * 20, "+timm/resnet18.a1"]),
)


@pytest.mark.parametrize(
    "expected_names",
    [
        {"timm/resnet50.tv_in1k": "resnet50", "torchvision/vgg16": "vgg16", "runs/model.v2": "runs/model.v2"},
        {"timm/resnet50.tv_in1k": "resnet50.tv_in1k", "timm/resnet50.a1_in1k": "resnet50.a1_in1k"},
        {"timm/inception_v3.tf_adv_in1k": "inception_v3.tf_adv_in1k"},
        {"timm/resnet18": "timm/resnet18", "resnet18": "resnet18"},
        {"timm/a.x+timm/b.y": "a+b", "timm/a.x": "a"},
        {"a" * 20 + "b" * 20: "a" * 14 + "..." + "b" * 14},
    ],
)
def test_name_keeps_only_its_distinguishing_parts(expected_names):
    assert ShortNames(expected_names).short_by_name == expected_names


@given(st.sets(NAME_STRATEGY, min_size=1))
def test_short_names_are_distinct_and_replace_whole_names(names):
    short_names = ShortNames(names)
    assert len(set(short_names.short_by_name.values())) == len(names)
    assert {name: short_names.shorten_text(name) for name in names} == short_names.short_by_name
