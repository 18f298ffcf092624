"""The architecture of the sample models."""

from torch import nn


def small_cnn(width: int = 16, hidden: int = 48) -> nn.Module:
    """Classifies normalized 28 x 28 grey digits."""
    return nn.Sequential(
        nn.Conv2d(1, width, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(width, 2 * width, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(2 * width * 7 * 7, hidden),
        nn.ReLU(),
        nn.Linear(hidden, 10),
    )


def small_mlp(features: int, classes: int, hidden: int = 32) -> nn.Module:
    """Classifies the rows of a table."""
    return nn.Sequential(nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, classes))
