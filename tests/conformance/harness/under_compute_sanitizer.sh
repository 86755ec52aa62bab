#!/usr/bin/env bash
# Usage: under_compute_sanitizer.sh CONFORMANCE [FLAG...]. Runs the quick GPU suite under NVIDIA's memory checker.
set -euo pipefail

if ! command -v compute-sanitizer >/dev/null || ! nvidia-smi -L >/dev/null 2>&1; then
  echo "Skipped because this needs a GPU and compute-sanitizer"
  exit 77
fi
# The library asks the driver about pointers and contexts by calls that may fail, and checks what each returns.
# The sanitizer loads the driver into every process, and lets no thread launch while another's stream waits.
unsuited=Cost.AHostJobLoadsNoCudaDriver:Streams.LetTwoCommunicatorsGoInOppositeOrders
exec compute-sanitizer --target-processes all --report-api-errors no --error-exitcode 1 \
  "$1" --memory=cuda --quick --hang-after=30 --gtest_filter="-$unsuited" "${@:2}"
