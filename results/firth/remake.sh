#!/bin/sh
# Make the shipped Firth results again. Each run replaces its own rows in the tables of this folder.
# Usage, from the checkout: sh results/firth/remake.sh NAME...      A stopped run resumes.
# `cosine` trains the backbone that `dc` uses. The runs `scores.*` come last, since they test the choices of the others.
set -eu

settings() {
    case $1 in
        linear) echo "full -p dataset cifar-fs -p head linear -p n_images 200 -p n_validation 50" ;;
        mlp) echo "full -p dataset cifar-fs -p head mlp -p n_images 200 -p n_validation 20 -p n_test 100" ;;
        cosine) echo "full -p dataset cifar-fs -p head cosine -p n_validation 100 -p n_test 1000" ;;
        dc) echo "full -p dataset cifar-fs -p head dc -p backbone_steps 0 -p n_validation 100 -p n_test 1000" ;;
        mini.authors.linear) echo "full -p mini authors -p head linear -p n_validation 100" ;;
        mini.authors.mlp) echo "full -p mini authors -p head mlp -p n_validation 100" ;;
        mini.proper.linear) echo "full -p mini proper -p head linear -p n_validation 50" ;;
        mini.proper.mlp) echo "full -p mini proper -p head mlp -p n_validation 50" ;;
        mini.unit.linear) echo "full -p mini unit -p head linear -p n_validation 400" ;;
        scores.linear) echo "saved -p mini authors,proper,unit -p head linear -p n_test 1000" ;;
        scores.mlp) echo "saved -p mini authors -p head mlp -p n_test 400" ;;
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

for name in "$@"; do
    options=$(settings "$name")
    run="results/runs/$name/firth_features"
    fslkit run firth_features --profile $options --out "results/runs/$name"
    case $name in
        scores.*) keep_scores "$run/scores.pt" "results/scores/firth.${name#scores.}.pt"; continue ;;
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
