#!/bin/sh
# Train the shipped MOCA models again, and copy each run into weights/ and results/.
# Usage, from the checkout: sh results/moca/remake.sh NAME...      A stopped run resumes.
set -eu

# Runs a notebook into results/runs/FOLDER, and sets $run to its own folder there.
run_as() {
    folder=$1
    shift
    fslkit run "$@" --out "results/runs/$folder"
    run="results/runs/$folder/$1"
}

keep_weights() {
    mkdir -p "weights/moca/$1"
    cp "$run"/weights/*.pt "weights/moca/$1/"
}

keep_results() {
    mkdir -p "results/moca/$1/figures"
    for table in "$run"/*.csv; do
        [ "$table" = "$run/samples.csv" ] || cp "$table" "results/moca/$1/"
    done
    cp "$run/run.json" "results/moca/$1/"
    cp "$run"/figures/*.png "results/moca/$1/figures/"
    if [ -d "$run/videos" ]; then cp -r "$run/videos" "results/moca/$1/"; fi
}

train() {
    run_as "$@" --profile full
    keep_weights "$1"
    keep_results "$1"
}

# Three seeds of every rule, and two more at the hazard that held-out data chooses.
study_stream() {
    train stream.study moca_classification -p dataset study -p n_seeds 3
    run_as stream.chosen moca_classification --profile full -p dataset study -p seed 3 -p n_seeds 2 -p hazard 0.25 -p window 3
    cp "$run/weights/hazard_0.25.0.pt" weights/moca/stream.study/hazard_0.25.3.pt
    cp "$run/weights/hazard_0.25.1.pt" weights/moca/stream.study/hazard_0.25.4.pt
}

# Score all the shipped seeds of each LSTM. The claims of every profile rest on these scores.
store_ball_scores() {
    rm -f results/scores/moca_bouncing_balls.pt
    run_as balls.study moca_bouncing_balls --profile saved -p dataset study -p n_seeds 10
    cp "$run/scores.pt" results/scores/moca_bouncing_balls.pt
    keep_results balls.study
}

# Ten seeds of each LSTM, and three of the kit's forecaster.
study_balls() {
    run_as balls.first moca_bouncing_balls --profile full -p dataset study -p n_seeds 3
    keep_weights balls.study
    keep_results balls.study  # of these, only the learning curves stay
    rm results/moca/balls.study/videos/forecasts_yours.mp4
    mkdir -p weights/moca/balls.best  # the forecaster saw none of the study's data, so it serves any
    mv weights/moca/balls.study/best.*.pt weights/moca/balls.best/
    for seed in 3 4 5 6 7 8 9; do
        run_as "balls.$seed" moca_bouncing_balls --profile full -p dataset study -p seed $seed -p n_seeds 1 -p best_steps 0 -p n_repeats 1
        for model in moca baseline; do
            cp "$run/weights/$model.0.pt" "weights/moca/balls.study/$model.$seed.pt"
        done
    done
    store_ball_scores
}

# Five seeds of MOCA in the study's own form, which take about two hours each.
rerun_balls() {
    run_as balls.rerun moca_bouncing_balls --profile full -p dataset study -p rerun true -p n_seeds 5 -p best_steps 0 -p n_repeats 2
    mkdir -p weights/moca/balls.rerun
    cp "$run"/weights/moca.*.pt weights/moca/balls.rerun/
    store_ball_scores
}

# Score all the shipped seeds of each rule. The claims of every profile rest on these scores.
store_image_scores() {
    rm -f results/scores/moca_images.*.pt
    for dataset in rainbow mini omniglot; do
        run_as "images.$dataset" moca_images --profile saved -p dataset $dataset -p n_seeds 3 -p n_test 200
        cp "$run/scores.pt" "results/scores/moca_images.$dataset.pt"
        keep_results "images.$dataset"
    done
}

# Three seeds of every rule on the paper's two streams, and one on Omniglot.
train_images() {
    for choice in rainbow:3 mini:3 omniglot:1; do
        run_as "images.train.${choice%:*}" moca_images --profile full -p dataset "${choice%:*}" -p n_seeds "${choice#*:}"
        for file in "$run"/weights/*.pt; do
            kept="weights/moca/images/$(basename "${file%.*.pt}")"
            mkdir -p "$kept"
            cp "$file" "$kept/"
        done
    done
    store_image_scores
}

# On generated data, only the weights, the record and any table that a notebook reads are kept.
train_on_generated() {
    run_as "$@" --profile full -p dataset generated -p n_seeds 1
    keep_weights "$1"
    mkdir -p "results/moca/$1"
    cp "$run/run.json" "results/moca/$1/"
    if [ -f "$run/held_out.csv" ]; then cp "$run/held_out.csv" "results/moca/$1/"; fi
}

for name in "$@"; do
    case $name in
        stream.study) study_stream ;;
        stream.generated) train_on_generated "$name" moca_classification ;;
        images) train_images ;;
        images.scores) store_image_scores ;;
        balls.study) study_balls ;;
        balls.rerun) rerun_balls ;;
        balls.generated) train_on_generated "$name" moca_bouncing_balls -p best_steps 0 ;;
        balls.scores) store_ball_scores ;;
        sinusoid)
            train "$name" moca_sinusoid
            run_as sinusoid.scores moca_sinusoid --profile saved -p n_test 400
            keep_results sinusoid
            ;;
        *) echo "Unknown name: $name" >&2; exit 2 ;;
    esac
done
