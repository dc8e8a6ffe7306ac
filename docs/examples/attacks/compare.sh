#!/bin/sh
# Scores fourteen small models with margin, aa-audited and aa, for the table in docs/performance.md.
# Usage: sh compare.sh DATA RESULTS, then python table.py RESULTS. DATA has CIFAR-10, MNIST and checkpoints/.
set -e
here=$(dirname "$0")
data=$1
results=$2

# compare NAME IMAGES FLAGS...: train one run in a folder of its own, and score it.
compare() {
    name=$1
    images=$2
    shift 2
    python -m bench.run --data "$data" --results "$results/$name" --launcher local --no-figures --seeds 7 \
        --set eval.attacks=margin,aa-audited,aa --set eval.size="$images" --set eval.aa_size="$images" "$@"
}

compare cifar-n-fgsm 1000 --protocol cifar10-small --grid n-fgsm
compare cifar-qub 1000 --protocol cifar10-small --grid fgsm-rs+qub-static
compare cifar-label-smoothing 1000 --protocol cifar10-small --grid n-fgsm --set train.label_smoothing=0.6
compare cifar-weight-averaging 1000 --protocol cifar10-small --grid fgsm-pgi --set train.weight_averaging=0.995
compare cifar-l2 500 --protocol cifar10-small --grid pgd-at@steps=3@step_size=0.5 --set threat.norm=l2 --set threat.eps=0.5
compare cifar-vit 600 --protocol cifar10-small --grid n-fgsm --set model.name="$here/networks.py:small_vit" \
    --set train.optimizer=adamw --set train.lr=0.002 --set train.epochs=3
compare cifar-fgsm-16 1000 --protocol cifar10-small --grid fgsm@step_size=1.25 --set threat.eps=16/255 --set eval.checkpoint=last

python "$here/two_digits.py" "$data" "$results/two-digits.npz"
compare two-digits 300 --protocol overfitting --grid trades@steps=2@step_size=0.75@beta=1 \
    --set data.name="$results/two-digits.npz" --set threat.eps=0.1 --set train.epochs=5
compare mnist-l2 300 --protocol overfitting --grid pgd-at@steps=5@step_size=0.4 --set threat.norm=l2 --set threat.eps=1.5
compare digits-trades 360 --protocol digits --grid trades --set tuned=false
for row in fgsm-rs zerograd gat sora+qub-static; do
    compare "mnist-$row" 300 --protocol overfitting --grid "$row" --set tuned=false
done
