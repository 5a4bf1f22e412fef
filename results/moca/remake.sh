#!/bin/sh
# Train the shipped MOCA models again, and copy each run into weights/ and results/.
# Usage, from the checkout: sh results/moca/remake.sh NAME...      A stopped run resumes.
set -eu

command_of() {
    case $1 in
        stream.study) echo "moca_classification -p dataset study" ;;
        stream.generated) echo "moca_classification -p dataset generated -p n_seeds 1" ;;
        stream.omniglot) echo "moca_classification -p dataset omniglot" ;;
        balls.study) echo "moca_bouncing_balls -p dataset study" ;;
        balls.generated) echo "moca_bouncing_balls -p dataset generated -p n_seeds 1 -p best_steps 0" ;;
        sinusoid) echo "moca_sinusoid" ;;
        *) echo "Unknown name: $1" >&2; exit 2 ;;
    esac
}

for name in "$@"; do
    command=$(command_of "$name")
    fslkit run $command --profile full --out "results/runs/$name"
    run="results/runs/$name/${command%% *}"
    mkdir -p "weights/moca/$name" "results/moca/$name"
    cp "$run"/weights/*.pt "weights/moca/$name/"
    cp -r "$run"/*.csv "$run/run.json" "$run/figures" "results/moca/$name/"
    if [ -d "$run/videos" ]; then cp -r "$run/videos" "results/moca/$name/"; fi
    if [ "$name" = balls.study ]; then  # the kit's forecaster saw none of the study's data, so it serves any
        mkdir -p weights/moca/balls.best
        mv weights/moca/balls.study/best.*.pt weights/moca/balls.best/
    fi
done
