#!/bin/sh
# Llama 3.1 70B in AQLM 1x16 on two 16 GB cards, each keeping up to 10 GiB of its weights in host memory.
#
#     serve_70b_on_two_gpus.sh [MODEL [FLAGS]]
#
# FLAGS override those below. For a GGUF file, add `--quantization gguf`.
# For other machines to reach the server, set ENGINE_API_KEY and add `--host 0.0.0.0`.
[ $# -gt 0 ] || set -- ISTA-DASLab/Meta-Llama-3.1-70B-Instruct-AQLM-PV-2Bit-1x16
model=$1
shift

exec engine serve "$model" --max-model-len 8192 --quantization aqlm -tp 2 --port 8050 \
    --served-model-name llama3.1-70b --disable-custom-all-reduce --cpu-offload-gb 10 "$@"
