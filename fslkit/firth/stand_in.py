"""A backbone so small that it trains in a second, for the font glyphs that stand in when there is no data."""

import torch
import torch.nn.functional as F
from torch import nn

from fslkit.datasets.images import Classes

N_CHANNELS = 32
N_FEATURES = N_CHANNELS * 4 * 4  # three strides of 2 take 28 pixels to 4
N_STEPS = 100
LEARNING_RATE = 3e-3


def train_backbone(base: Classes, generator: torch.Generator) -> nn.Module:
    """Train a classifier of the base classes, and return it without its head, in evaluation mode."""
    n_classes, n_images = base.examples.shape[:2]
    with torch.random.fork_rng(devices=[]):  # layers draw their first weights from the global generator
        torch.default_generator.manual_seed(0)
        backbone = nn.Sequential(_block(1), _block(N_CHANNELS), _block(N_CHANNELS), nn.Flatten())
        classifier = nn.Sequential(backbone, nn.Linear(N_FEATURES, n_classes))

    optimiser = torch.optim.Adam(classifier.parameters(), LEARNING_RATE)
    labels = torch.arange(n_classes)
    for _ in range(N_STEPS):
        rows = torch.randint(n_images, (n_classes,), generator=generator)  # one image of each class
        logits = classifier(base.examples[labels, rows])
        optimiser.zero_grad()
        F.cross_entropy(logits, labels).backward()
        optimiser.step()
    return backbone.eval()


def _block(in_channels: int) -> nn.Module:
    convolution = nn.Conv2d(in_channels, N_CHANNELS, kernel_size=3, stride=2, padding=1)
    return nn.Sequential(convolution, nn.BatchNorm2d(N_CHANNELS), nn.ReLU())
