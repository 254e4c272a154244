#!/bin/sh
# Mixtral 8x7B in AWQ as one copy over four cards: two stages, each cut in two.
#
#     serve_mixtral_on_four_gpus.sh [MODEL [FLAGS]]
#
# FLAGS override those below. For two copies on two cards each, add `-pp 1 -dp 2`.
[ $# -gt 0 ] || set -- casperhansen/mixtral-instruct-awq
model=$1
shift

exec engine serve "$model" --tensor-parallel-size 2 --pipeline-parallel-size 2 "$@"
