"""The replacement CPU kernels, compared with torch's kernels."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from attacks.models import cpu_kernels
from attacks.models.autograd import find_graph_nodes
from attacks.models.evaluation_mode import use_evaluation_mode
from tests.bundled_models import load_bundled_model, load_mnist


@given(
    kernel=st.sampled_from([3, (2, 5)]),
    stride=st.integers(1, 3),
    padding=st.integers(0, 2),
    dilation=st.integers(1, 2),
    bias=st.booleans(),
    channel_count=st.sampled_from([1, 3]),
    is_grouped=st.booleans(),
)
def test_values_and_gradients_match_torch(kernel, stride, padding, dilation, bias, channel_count, is_grouped):
    torch.manual_seed(0)
    images = torch.rand(3, channel_count, 13, 11)
    group_count = channel_count if is_grouped else 1
    convolution = nn.Conv2d(channel_count, 18, kernel, stride, padding, dilation, group_count, bias)
    # The first linear layer receives a four-dimensional input.
    model = nn.Sequential(
        convolution, nn.Tanh(), nn.Linear(convolution(images).shape[3], 4, bias), nn.Flatten(), nn.LazyLinear(5)
    )
    model(images)
    logits_by_mode = []
    gradients_by_mode = []
    with use_evaluation_mode(model, images), torch.enable_grad():
        for ignores_size in (False, True):
            inputs = images.clone().requires_grad_()
            with cpu_kernels._KernelOverrideMode(ignores_size):
                logits = model(inputs)
            assert ("OneDnnLinear" in logits.grad_fn.name()) == ignores_size
            has_input_kernel = any("InputConvolution" in node.name() for node in find_graph_nodes(logits))
            assert has_input_kernel == (ignores_size and (channel_count == 1 or (stride > 1 and not is_grouped)))
            logits_by_mode.append(logits)
            gradients_by_mode.extend(torch.autograd.grad(logits.square().sum(), inputs))
    assert torch.allclose(*logits_by_mode, atol=1e-6)
    assert torch.allclose(*gradients_by_mode, atol=1e-6)


def test_kernels_are_enabled_only_for_models_that_support_them():
    class VmapModel(nn.Sequential):
        def forward(self, images):
            return torch.vmap(super().forward)(images[:, None])[:, 0]

    model = load_bundled_model("mnist-madry-a").requires_grad_(False)
    images, _ = load_mnist(8)
    fast_model = cpu_kernels.enable_cpu_kernels(model, images)
    assert fast_model is not model
    assert torch.allclose(fast_model(images), model(images), atol=1e-4)
    vmap_model = VmapModel(model)
    assert cpu_kernels.enable_cpu_kernels(vmap_model, images) is vmap_model
