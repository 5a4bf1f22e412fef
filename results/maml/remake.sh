#!/bin/sh
# Train the shipped MAML models again, and copy each into weights/ and results/.
# Usage, from the checkout: sh results/maml/remake.sh NAME...      A stopped run resumes.
set -eu

long="-p n_validation 64 -p n_test 400"
short="-p n_shot 1 -p n_epochs 5 -p n_validation 32 -p n_test 400"
ablation="$short -p test_steps 3"
part="-p preset best -p n_epochs 1 -p epoch_length 400 -p n_validation 8 -p n_test 100 -p test_steps 1"

settings() {
    case $1 in
        study.5w5s) echo "$long" ;;
        study.5w1s) echo "-p n_shot 1 $long" ;;
        study.20w1s) echo "-p n_way 20 -p n_shot 1 -p n_validation 32 -p n_test 100" ;;
        study.20w5s) echo "-p n_way 20 -p n_epochs 28 -p n_validation 16 -p n_test 60" ;;
        paper.5w1s) echo "-p preset paper -p n_shot 1 -p test_steps 1,3" ;;
        best) echo "-p preset best -p n_test 100 -p test_steps 0,1,3,5,10" ;;
        alphabets) echo "-p preset alphabets -p n_test 200 -p test_steps 0,1,3,5,10" ;;
        steps.1) echo "$short" ;;
        steps.3.full) echo "-p n_shot 1 -p inner_steps 3 $long" ;;
        steps.5.full) echo "-p n_shot 1 -p inner_steps 5 $long" ;;
        change.float32) echo "$ablation -p bfloat16 false" ;;
        change.split) echo "$ablation -p split paper" ;;
        change.rotations) echo "$ablation -p rotations true" ;;
        change.first_order) echo "$ablation -p first_order true" ;;
        change.anil) echo "$ablation -p anil true" ;;
        change.inductive) echo "$ablation -p inductive true" ;;
        part.all) echo "$part" ;;
        part.no_centre) echo "$part -p centre false" ;;
        part.no_warp) echo "$part -p warp false" ;;
        part.no_symmetries) echo "$part -p rotations false -p mirrors false" ;;
        part.study_network) echo "$part -p network study" ;;
        part.head_only) echo "$part -p anil true" ;;
        *) echo "Unknown name: $1" >&2; exit 2 ;;
    esac
}

for name in "$@"; do
    if [ "$name" = sinusoid ]; then
        fslkit run maml_sinusoid --profile full --out results/runs/sinusoid
        run=results/runs/sinusoid/maml_sinusoid
        mkdir -p weights/maml/sinusoid results/maml/sinusoid
        cp "$run"/history_*.csv "$run/metrics.csv" results/maml/sinusoid/
        cp "$run"/weights/*.pt weights/maml/sinusoid/
        cp "$run/scores.pt" results/scores/maml_sinusoid.pt
        continue
    fi
    case $name in rivals.*)  # rivals.omniglot or rivals.cifar-fs
        fslkit run maml_rivals --profile full -p dataset "${name#rivals.}" --out "results/runs/$name"
        for file in "results/runs/$name"/maml_rivals/weights/*.seed0.pt; do
            cp "$file" "weights/maml/rivals/$(basename "$file" .seed0.pt).pt"
        done
        cp "results/runs/$name/maml_rivals/scores.pt" "results/scores/maml_$name.pt"
        continue
    esac
    case $name in scores.*)  # such as scores.20w1s: the stored scores of a shipped study model
        form=${name#scores.}
        shots=${form#*w}
        case $form in 20w*) steps=5 ;; *) steps=3 ;; esac
        fslkit run maml_omniglot --profile saved -p dataset omniglot -p n_way "${form%w*}" -p n_shot "${shots%s}" \
            -p n_test 2000 -p test_steps "$steps" --out "results/runs/$name"
        mkdir -p results/scores
        cp "results/runs/$name/maml_omniglot/scores.pt" "results/scores/maml_study.$form.pt"
        continue
    esac
    options=$(settings "$name")
    fslkit run maml_omniglot --profile full -p dataset omniglot $options --out "results/runs/$name"
    run="results/runs/$name/maml_omniglot"
    mkdir -p weights/maml "results/maml/$name"
    cp "$run"/history_*.csv "$run/run.json" "results/maml/$name/"
    case $name in paper.*) cp "$run/scores.pt" "results/scores/maml_$name.pt" ;; esac
    case $name in
        change.* | part.* | steps.*) ;;  # only their tables are shipped
        *) cp "$run/weights/model.pt" "weights/maml/$name.pt" ;;
    esac
done
