#!/usr/bin/env bash
# Usage: with_cuda_in_ucx.sh COMMAND... Runs it if UCX can copy GPU memory.
set -euo pipefail

if [[ $(ucx_info -d 2>/dev/null) != *cuda_copy* ]]; then
  echo "Skipped because this needs a GPU, and a UCX that was built for CUDA, with its ucx_info"
  exit 77
fi
# UCX's copies must not share a hardware queue with a stream that waits for them.
CUDA_DEVICE_MAX_CONNECTIONS=32 exec "$@"
