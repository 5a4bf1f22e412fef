"""Train a ResNet-10 on mini-ImageNet's base classes, and extract the other classes' features in two ways.

python tools/mini_imagenet_features.py IMAGES OUT

OUT/proper/ holds features from evaluation mode. OUT/authors/ holds them as the Firth authors' code extracts theirs: in
training mode, on batches of 32 in class order. `fslkit run firth_features -p features DIR` takes either folder.
A stopped run resumes.
"""

import argparse
import copy
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torchvision.models.resnet import BasicBlock, ResNet

from fslkit import _files
from fslkit.datasets import mini_imagenet
from fslkit.datasets.episodes import EpisodeSampler
from fslkit.datasets.images import Classes
from fslkit.runs import checkpoints, machine, storage
from fslkit.runs.claims import estimate

CROP = 64  # pixels; the authors' is 224
BATCH_SIZE, AUTHORS_BATCH_SIZE = 128, 32
LR, MOMENTUM, WEIGHT_DECAY = 0.1, 0.9, 5e-4
SMALLEST_CROP = 0.5  # of an image's side
TEST_CROP = 224 / 256
COLOUR_JITTER = 0.3
N_BASE_IMAGES = 100  # of each class, whose features are written
SNAPSHOTS = (2, 5, 10, 20, 35)  # epochs
N_EPISODES, N_WAY, N_QUERY = 1000, 5, 15


def cropped(images, side, centre):
    """uint8 (image, 3, 84, 84) to floats (image, 3, 64, 64). `side` and `centre` are (image, 2), in half-widths."""
    maps = torch.cat([torch.diag_embed(side), centre[..., None]], 2).to(images.device)
    grid = F.affine_grid(maps, [len(images), 3, CROP, CROP], align_corners=False)
    pixels = F.grid_sample(images / 255, grid, padding_mode="border", align_corners=False)
    return (4 * pixels - 2).contiguous(memory_format=torch.channels_last)  # centred, and at about unit scale


def augmented(images, generator):
    """A random crop, flip, contrast and brightness for each image."""

    def uniform(low, high, *shape):
        return low + (high - low) * torch.rand(len(images), *shape, generator=generator)

    side = uniform(SMALLEST_CROP, 1, 2)
    centre = uniform(-1, 1, 2) * (1 - side)
    side[:, 0] *= uniform(-1, 1).sign()
    contrast, brightness = (uniform(-COLOUR_JITTER, COLOUR_JITTER, 1, 1, 1).to(images.device) for _ in range(2))
    return cropped(images, side, centre) * (1 + contrast) + 2 * brightness


@torch.no_grad()
def features_of(network, classes, as_authors=False):
    """Pooled features (class, example, 512). In training mode, batch norm subtracts each batch's own mean."""
    body = copy.deepcopy(network).train(as_authors)
    body.fc = torch.nn.Identity()
    rows = []
    for images in classes.examples.flatten(0, 1).split(AUTHORS_BATCH_SIZE):
        side, centre = torch.full([len(images), 2], TEST_CROP), torch.zeros(len(images), 2)
        rows.append(body(cropped(images.to(network.conv1.weight.device), side, centre)).cpu())
    return torch.cat(rows).unflatten(0, (len(classes), -1))


def nearest_mean_accuracy(features, base_mean, n_shot):
    """At 5 ways, by the nearest class mean of centred, unit-length features (class, example, feature)."""
    classes = Classes(F.normalize(features - base_mean, dim=2), tuple(map(str, range(len(features)))), "features")
    episodes = EpisodeSampler(classes, N_WAY, n_shot, N_QUERY).sample(N_EPISODES, torch.Generator().manual_seed(0))
    means = episodes.support.unflatten(1, (N_WAY, n_shot)).mean(2)
    is_right = torch.cdist(episodes.query, means).argmin(2) == episodes.query_labels
    return estimate(100 * is_right.double().mean(1))


def first_images(classes, count):
    return Classes(classes.examples[:, :count], classes.names, classes.source)


def snapshot_file(out, n_epochs, seed, epoch):
    return out / f"resnet10.{n_epochs}.{seed}.after_{epoch}.pt"


def untrained(seed, device):
    torch.manual_seed(seed)
    network = ResNet(BasicBlock, [1, 1, 1, 1], num_classes=len(mini_imagenet.CLASSES["base"]))
    return network.to(device, memory_format=torch.channels_last)


def train(base, validation, n_epochs, seed, device, out):
    """The network of the epoch that scores best on the validation classes. `SNAPSHOTS` are saved on the way."""
    network = untrained(seed, device)
    images = base.examples.flatten(0, 1)
    labels = torch.arange(len(base)).repeat_interleave(base.examples.shape[1])
    n_batches = len(images) // BATCH_SIZE
    optimiser = torch.optim.SGD(network.parameters(), LR, MOMENTUM, weight_decay=WEIGHT_DECAY, nesterov=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, LR, total_steps=n_epochs * n_batches, pct_start=0.1, cycle_momentum=False
    )
    generator, best = torch.Generator().manual_seed(seed), {"accuracy": 0.0}

    parts = dict(network=network, optimiser=optimiser, schedule=schedule, generator=generator, best=best)
    for epoch in checkpoints.resumable(out / f"resnet10.{n_epochs}.{seed}.pt", n_epochs, parts, seconds={}):
        for rows in torch.randperm(len(images), generator=generator).split(BATCH_SIZE)[:n_batches]:
            inputs = augmented(images[rows].to(device), generator)
            with torch.autocast(device.type, torch.bfloat16, enabled=machine.has_bfloat16(device)):
                loss = F.cross_entropy(network(inputs), labels[rows].to(device))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()

        base_mean = features_of(network, first_images(base, 5)).mean((0, 1))
        accuracy = nearest_mean_accuracy(features_of(network, first_images(validation, 100)), base_mean, n_shot=1).mean
        print(f"\nepoch {epoch + 1}: last loss {loss.item():.2f}, validation accuracy {accuracy:.2f}% at one shot")
        if accuracy > best["accuracy"]:
            best.update(accuracy=accuracy, epoch=epoch + 1, state=copy.deepcopy(network.state_dict()))
        if epoch + 1 in SNAPSHOTS:
            storage.save(snapshot_file(out, n_epochs, seed, epoch + 1), {"state": network.state_dict()})
    print(f"Keeping epoch {best['epoch']}.")
    network.load_state_dict(best["state"])
    return network


def save(path, features):
    """As a feature file, from (class, example, feature)."""
    labels = np.arange(len(features)).repeat(features.shape[1])
    _files.make_folder(path.parent)
    np.savez_compressed(path, features=features.flatten(0, 1).numpy(), labels=labels)


def start(description):
    """The command's options, the images of each split, and the device."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path, help="a copy of mini-ImageNet")
    parser.add_argument("out", type=Path, help="a folder for the checkpoint and the features")
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--n-images", type=int, default=mini_imagenet.N_IMAGES, help="of each class, at least 20")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()

    splits = {
        split: mini_imagenet.load_mini_imagenet(options.images, split, options.n_images)
        for split in mini_imagenet.CLASSES
    }
    machine.keep_freed_memory()
    return options, splits, machine.choose_device(options.device)


if __name__ == "__main__":
    options, splits, device = start(__doc__)
    network = train(splits["base"], splits["val"], options.epochs, options.seed, device, options.out)
    splits["base"] = first_images(splits["base"], N_BASE_IMAGES)
    for way in ("proper", "authors"):
        features = {split: features_of(network, classes, way == "authors") for split, classes in splits.items()}
        for split, rows in features.items():
            save(options.out / way / f"{split}.npz", rows)
        for n_shot in (1, 5):
            accuracy = nearest_mean_accuracy(features["novel"], features["base"].mean((0, 1)), n_shot)
            print(f"{way}, {N_WAY}-way {n_shot}-shot: {accuracy.mean:.2f}% ({accuracy.low:.2f} to {accuracy.high:.2f})")
