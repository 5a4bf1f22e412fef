"""Train a ResNet-10, and measure Firth's gain under the authors' protocol along the way and at the end.

python tools/gain_against_backbone.py IMAGES OUT --epochs 2 --seed 0

It replaces that training's rows in results/firth/backbones.csv. The gain is the 3-layer head's at ten shots.
OUT is shared with mini_imagenet_features.py, so a network that either has trained is not trained again.
"""

from pathlib import Path

import mini_imagenet_features as resnet
import pandas as pd
import torch

from fslkit import firth
from fslkit.datasets import fixed_queries, mini_features
from fslkit.runs import storage
from fslkit.runs.claims import estimate

TABLE = Path(__file__).parents[1] / "results/firth/backbones.csv"
N_WAY, N_SHOT = 16, 10
LAMS = [0, 0.01, 0.03, 0.1, 0.3, 1, 3, 10]
N_VALIDATION, N_TEST = 50, 200  # episodes


def accuracies(features, lams, n_episodes):
    """In percent as (episode, λ), on features (class, example, feature). Every backbone gets the same episodes."""
    generator = torch.Generator().manual_seed(0)
    episodes = fixed_queries.sample(features[:N_WAY], N_SHOT, fixed_queries.N_QUERY, n_episodes, generator)
    return firth.accuracies(firth.MLP, episodes, [firth.Fit(lam) for lam in lams], generator).double()


def gain_on(validation, test):
    """The λ that the validation classes choose, the plain head's test accuracy, and that λ's gain over it."""
    lam = LAMS[accuracies(validation, LAMS, N_VALIDATION).mean(0).argmax()]
    plain, penalised = accuracies(test, [0, lam], N_TEST).T
    return {"lam": lam, "before": plain.mean().item(), **estimate(penalised - plain)._asdict()}


def gain_of(network, splits):
    features = (resnet.features_of(network, splits[split], as_authors=True).numpy() for split in ("val", "novel"))
    return gain_on(*(torch.from_numpy(mini_features.thinned(each)) for each in features))


def replace_rows(rows):
    """Write these rows into the table, in place of any for the same point of the same training."""
    table = pd.concat([pd.read_csv(TABLE), pd.DataFrame(rows)])
    key = ["n_epochs", "seed", "epoch"]
    table.drop_duplicates(key, keep="last").sort_values(key).to_csv(TABLE, index=False, float_format="%.6g")


if __name__ == "__main__":
    options, splits, device = resnet.start(__doc__)
    n_epochs, seed = options.epochs, options.seed
    network = resnet.train(splits["base"], splits["val"], n_epochs, seed, device, options.out)
    rows = [{"n_epochs": n_epochs, "seed": seed, "epoch": n_epochs, **gain_of(network, splits)}]
    for epoch in (epoch for epoch in resnet.SNAPSHOTS if epoch < n_epochs):
        network.load_state_dict(storage.load(resnet.snapshot_file(options.out, n_epochs, seed, epoch))["state"])
        rows.append({"n_epochs": n_epochs, "seed": seed, "epoch": epoch, **gain_of(network, splits)})
    replace_rows(rows)
    print(pd.DataFrame(rows).round(2).to_string(index=False))
