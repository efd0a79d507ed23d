"""The papers' architectures, and a ResNet for small images.

In the former, max pooling precedes the ReLU, which gives the same function with a quarter of the ReLU's inputs.
"""

from torch import nn


def cw_mnist(classes: int = 10) -> nn.Module:
    """Create Carlini and Wagner's network for 1x28x28 images.

    Args:
        classes: The number of logits.
    """
    return _create_carlini_wagner_network(
        input_channel_count=1, filter_count=32, feature_map_size=4, hidden_unit_count=200, class_count=classes
    )


def cw_cifar(classes: int = 10) -> nn.Module:
    """Create Carlini and Wagner's network for 3x32x32 images.

    Args:
        classes: The number of logits.
    """
    return _create_carlini_wagner_network(
        input_channel_count=3, filter_count=64, feature_map_size=5, hidden_unit_count=256, class_count=classes
    )


def madry_mnist(classes: int = 10, width: int = 32, hidden: int = 1024) -> nn.Module:
    """Create Madry et al.'s network for 1x28x28 images. The default sizes are the authors'.

    Args:
        classes: The number of logits.
        width: The filter count of the first convolution. The second has twice as many.
        hidden: The unit count of the fully connected hidden layer.
    """
    network = nn.Sequential(
        nn.Conv2d(1, width, 5, padding=2),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        nn.Conv2d(width, 2 * width, 5, padding=2),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(2 * width * 7 * 7, hidden),
        nn.ReLU(inplace=True),
        nn.Linear(hidden, classes),
    )
    for name, parameter in network.named_parameters():
        if name.endswith("weight"):
            nn.init.trunc_normal_(parameter, std=0.1, a=-0.2, b=0.2)
        else:
            nn.init.constant_(parameter, 0.1)
    return network


def resnet18_cifar(classes: int = 10) -> nn.Module:
    """Create a ResNet-18 for 3x32x32 images: its first convolution is 3x3 with stride 1, and no pooling follows it.

    Args:
        classes: The number of logits.
    """
    # torchvision takes seconds to import, and the other networks do not need it.
    from torchvision.models import resnet18

    network: nn.Module = resnet18(num_classes=classes)
    network.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    network.maxpool = nn.Identity()
    return network


def _create_carlini_wagner_network(
    input_channel_count: int, filter_count: int, feature_map_size: int, hidden_unit_count: int, class_count: int
) -> nn.Module:
    network = nn.Sequential(
        *_create_convolution_block(input_channel_count, filter_count),
        *_create_convolution_block(filter_count, 2 * filter_count),
        nn.Flatten(),
        nn.Linear(2 * filter_count * feature_map_size**2, hidden_unit_count),
        nn.ReLU(inplace=True),
        nn.Dropout(0.5),
        nn.Linear(hidden_unit_count, hidden_unit_count),
        nn.ReLU(inplace=True),
        nn.Linear(hidden_unit_count, class_count),
    )
    # The authors used the default initialization of Keras.
    for name, parameter in network.named_parameters():
        if name.endswith("weight"):
            nn.init.xavier_uniform_(parameter)
        else:
            nn.init.zeros_(parameter)
    return network


def _create_convolution_block(input_channel_count: int, output_channel_count: int) -> list[nn.Module]:
    return [
        nn.Conv2d(input_channel_count, output_channel_count, 3),
        nn.ReLU(inplace=True),
        nn.Conv2d(output_channel_count, output_channel_count, 3),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
    ]
