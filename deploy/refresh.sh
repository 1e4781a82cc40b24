#!/bin/sh
# Trains the live head on the server's records, and swaps the result in if it passes the gate.
#
#   refresh.sh MODEL [ARGUMENTS OF train-head...]
#
# Run it in the folder of `serve-head live-head --record records --watch`, where live-head is a symbolic link.
set -eu

if [ $# -lt 1 ] || [ ! -L live-head ]; then
    echo "error: give the model as the first argument, and make live-head a symbolic link to a head." >&2
    exit 2
fi
model=$1
shift
run=runs/$(date +%Y%m%d-%H%M%S)

# train-head evaluates on requests that it held out. It fails if a reply changes or the head gains too little.
if ! train-head --target "$model" --data records --output "$run" head.init_from=live-head \
    "eval.min_gain=${MIN_GAIN:-1.05}" wandb.mode=disabled "$@"; then
    echo "The live head stays, because $run did not pass." >&2
    exit 1
fi

ln -sfn "$(readlink live-head)" previous-head
ln -sfn "$run/head" live-head
echo "live-head is now $run/head, and previous-head is the one before it."
