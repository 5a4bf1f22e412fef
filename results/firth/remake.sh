#!/bin/sh
# Make the shipped Firth results again. Each run replaces its own rows in the tables of this folder.
# Usage, from the checkout: sh results/firth/remake.sh NAME...      A stopped run resumes.
# `cosine` trains the backbone that `dc` uses. The runs on mini-ImageNet also replace their stored scores.
# `backbones` reads mini-ImageNet from the folder that the variable IMAGES names.
set -eu

on_dinov2="-p head linear -p n_shot 1,5,10 -p imbalanced false -p rival l2,step,both -p n_validation 50"
unit_dinov2=results/runs/dinov2.features

settings() {
    case $1 in
        linear) echo "full -p dataset cifar-fs -p head linear -p n_images 200 -p n_validation 50" ;;
        mlp) echo "full -p dataset cifar-fs -p head mlp -p n_images 200 -p n_validation 20 -p n_test 100" ;;
        cosine) echo "full -p dataset cifar-fs -p head cosine -p n_validation 100 -p n_test 1000" ;;
        dc) echo "full -p dataset cifar-fs -p head dc -p backbone_steps 0 -p n_validation 100 -p n_test 1000" ;;
        dinov2.raw) echo "full $on_dinov2 -p dataset cifar-fs -p n_images 100 -p backbone facebook/dinov2-small" ;;
        dinov2.unit) echo "full $on_dinov2 -p features $unit_dinov2" ;;
        mini.authors.linear) echo "full -p mini authors -p head linear -p n_validation 100" ;;
        mini.authors.mlp) echo "full -p mini authors -p head mlp -p n_validation 100" ;;
        mini.proper.linear) echo "full -p mini proper -p head linear -p n_validation 50 -p n_test 400" ;;
        mini.proper.mlp) echo "full -p mini proper -p head mlp -p n_validation 50 -p n_test 200" ;;
        mini.proper.cosine) echo "full -p mini proper -p head cosine -p n_validation 100 -p n_test 1000" ;;
        mini.proper.dc) echo "full -p mini proper -p head dc -p n_validation 30 -p n_test 120" ;;
        mini.unit.linear) echo "full -p mini unit -p head linear -p n_validation 400" ;;
        *) echo "Unknown name: $1" >&2; exit 2 ;;
    esac
}

keep_scores() {  # all but the coin's, which every run computes whole
    python - "$1" "$2" <<'END'
import sys
from pathlib import Path

from fslkit.runs import storage

made, shipped = map(Path, sys.argv[1:])
storage.save(shipped, {"scores": [each for each in storage.load(made)["scores"] if each["claim"] != "firth.geometric"]})
END
}

write_unit_dinov2() {  # centred on the validation classes' mean, and scaled to unit length
    mkdir -p "$unit_dinov2"
    python - "$unit_dinov2" <<'END'
import sys

import numpy as np
from torch.nn.functional import normalize

from fslkit.datasets import backbones, features

found = features.from_cifar_fs(backbones.from_timm("facebook/dinov2-small"), n_images=100)
splits = {"val": found.validation().examples, "novel": found.test.examples}
for split, examples in splits.items():
    unit = normalize(examples - splits["val"].mean((0, 1)), dim=2)
    labels = np.arange(len(unit)).repeat(unit.shape[1])
    np.savez(f"{sys.argv[1]}/unit_dinov2_{split}.npz", features=unit.flatten(0, 1).numpy(), labels=labels)
END
}

train_backbones() {  # each pair is a number of epochs, and a seed
    for training in 2,0 2,1 2,2 50,0 50,1; do
        python tools/gain_against_backbone.py "$IMAGES" results/runs/resnet10 --epochs "${training%,*}" --seed "${training#*,}"
    done
}

for name in "$@"; do
    case $name in
        backbones) train_backbones; continue ;;
        dinov2.unit) write_unit_dinov2 ;;
    esac
    options=$(settings "$name")
    run="results/runs/$name/firth_features"
    fslkit run firth_features --profile $options --out "results/runs/$name"
    case $name in
        mini.*) keep_scores "$run/scores.pt" "results/scores/firth.$name.pt" ;;
        dinov2.*) for table in metrics controls; do cp "$run/$table.csv" "results/firth/$name.$table.csv"; done; continue ;;
        cosine) cp "$run/weights/s2m2.pt" weights/firth/ ;;
    esac
    python - "$run" <<'END'
import sys
from pathlib import Path

import pandas as pd

for table, key in [("metrics", "experiment"), ("validation", "experiment"), ("controls", "setting")]:
    made, shipped = Path(sys.argv[1], f"{table}.csv"), Path(f"results/firth/{table}.csv")
    if made.exists():
        new, old = pd.read_csv(made), pd.read_csv(shipped)
        rows = pd.concat([old[~old[key].isin(new[key])], new[old.columns]])
        rows.to_csv(shipped, index=False, float_format="%.6g")
END
done
