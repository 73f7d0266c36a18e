#!/bin/sh
# The CUDA tests, then the speed benchmark on random weights. Needs no network.
set -e
cd "$(dirname "$0")/.."
python -m pytest -m cuda
python -m eval.speed --contenders lora trl-default trl-grouped
