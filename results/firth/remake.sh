#!/bin/sh
# Make the shipped Firth runs again, and copy each into results/ and weights/. `cosine` trains the backbone for `dc`.
# Usage, from the checkout: sh results/firth/remake.sh NAME...      A stopped run resumes.
set -eu

settings() {
    case $1 in
        linear) echo "-p n_images 200 -p n_validation 50" ;;
        mlp) echo "-p n_images 200 -p n_validation 20 -p n_test 100" ;;
        cosine) echo "-p n_validation 100 -p n_test 1000" ;;
        dc) echo "-p backbone_steps 0 -p n_validation 100 -p n_test 1000" ;;
        mini.authors.linear) echo "-p mini authors -p head linear -p n_validation 100" ;;
        mini.authors.mlp) echo "-p mini authors -p head mlp -p n_validation 100" ;;
        mini.proper.linear) echo "-p mini proper -p head linear -p n_validation 50" ;;
        mini.proper.mlp) echo "-p mini proper -p head mlp -p n_validation 50" ;;
        mini.unit.linear) echo "-p mini unit -p head linear -p n_validation 400" ;;
        *) echo "Unknown name: $1" >&2; exit 2 ;;
    esac
}

for name in "$@"; do
    options=$(settings "$name")
    run="results/runs/$name/firth_features"
    case $name in mini.*)
        fslkit run firth_features --profile full $options --out "results/runs/$name"
        mkdir -p "results/firth/$name"
        cp "$run/metrics.csv" "$run/validation.csv" "$run/run.json" "results/firth/$name/"
        continue ;;
    esac
    fslkit run firth_features --profile full -p dataset cifar-fs -p head "$name" $options --out "results/runs/$name"
    mkdir -p weights/firth "results/firth/$name/figures"
    cp "$run"/*.csv "$run/run.json" "results/firth/$name/"
    cp "$run"/figures/gain_*.png "results/firth/$name/figures/"
    case $name in linear | cosine) cp "$run/figures/controls.png" "results/firth/$name/figures/" ;; esac
    if [ "$name" = cosine ]; then
        cp "$run"/figures/[bl]*.png "$run"/figures/geometric_*.png results/firth/cosine/figures/
        cp "$run/weights/s2m2.pt" weights/firth/
    else
        rm "results/firth/$name/bias.csv"  # the same in every run
    fi
done
