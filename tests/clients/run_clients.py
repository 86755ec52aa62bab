#!/usr/bin/env python3
"""Runs PyTorch, JAX, CuPy and nccl4py jobs on Tutti, all ranks on one GPU, and checks their results."""

import argparse
import importlib.util
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from launches import SKIPPED, has_gpu, launch, say

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Suite:
    package: str
    script: str
    ranks: int
    gpus: int = 0
    flags: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    runs_on_cpu: bool = False
    options: tuple[str, ...] = ()  # Of `tutti run`.


def torch_suite(ranks: int, *flags: str, allocator: str = "backend:native") -> Suite:
    return Suite("torch", "torch_ranks.py", ranks, ranks, flags, {"PYTORCH_CUDA_ALLOC_CONF": allocator}, True)


SUITES = {
    "torch-8": torch_suite(8),
    "torch-4": torch_suite(4, "--lazy", allocator="expandable_segments:True"),
    "torch-2": torch_suite(2),
    "torch-pool": torch_suite(2, allocator="backend:cudaMallocAsync"),
    "torch-checked": replace(torch_suite(4), options=("--check-streams",)),
    "torch-devices": Suite("torch", "torch_devices.py", 1, gpus=4, variables={"CUDA_DEVICE_MAX_CONNECTIONS": "32"}),
    "torch-symmetric": Suite("torch", "torch_symmetric.py", 4, gpus=4),
    "jax": Suite("jax", "jax_ranks.py", 4, variables={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, runs_on_cpu=True),
    "cupy": Suite("cupy", "cupy_ranks.py", 4),
    "nccl4py": Suite("nccl", "nccl4py_ranks.py", 4),
}


def command_for(suite: Suite, options: argparse.Namespace, folder: str) -> list[str]:
    script = [str(HERE / suite.script), folder, *suite.flags]
    gpus = ["--gpus", str(suite.gpus), *suite.options] if suite.gpus and not options.cpu else []
    if suite.script != "torch_ranks.py":
        return [options.tutti, "run", "-n", str(suite.ranks), *gpus, "--", sys.executable, *script]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={suite.ranks}"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    # `-n 1` ends torchrun's workers too if the suite runs out of time.
    return [options.tutti, "run", "-n", "1", *gpus, "--", *torchrun, *rendezvous, *script, *["--cpu"] * options.cpu]


def run_suite(name: str, options: argparse.Namespace) -> str:
    suite = SUITES[name]
    if importlib.util.find_spec(suite.package) is None:
        return f"skipped: {suite.package} is not installed"
    if not (suite.runs_on_cpu if options.cpu else has_gpu()):
        return "skipped: needs a GPU"
    variables = suite.variables | {"OMP_NUM_THREADS": "1", "CHECK_SECONDS": str(options.check_timeout)}
    variables |= {"PYTHONDONTWRITEBYTECODE": "1"} | ({"JAX_PLATFORMS": "cpu"} if options.cpu else {})
    lines: list[str] = []

    def show(line: str) -> None:
        lines.append(line)
        say(f"[{name}] {line}")

    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        status = launch(command_for(suite, options, folder), variables, options.timeout, show)
    passed = sum(line.startswith("ok ") for line in lines)
    failed = [line.split()[1] for line in lines if line.startswith("FAIL ")]
    summary = f"{passed} checks ok in {time.monotonic() - start:.0f} s"
    if status == 0 and any(line.startswith("finished: 0 of") for line in lines):
        return f"passed: {summary}"
    return f"FAILED: {' '.join(failed) or ('out of time' if status is None else f'exit status {status}')}; {summary}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tutti", help="the path of bin/tutti")
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--jobs", type=int, default=1, help="suites to run at once")
    parser.add_argument("--timeout", type=float, default=240, help="seconds for a suite")
    parser.add_argument("--check-timeout", type=float, default=40, help="seconds before a check counts as hung")
    parser.add_argument("--cpu", action="store_true", help="run over Gloo instead of Tutti, to check the checks")
    options = parser.parse_intermixed_args()
    names = options.suites or list(SUITES)
    if unknown := set(names) - set(SUITES):
        parser.error(f"unknown suite {min(unknown)}")
    with ThreadPoolExecutor(options.jobs) as pool:
        verdicts = list(pool.map(lambda name: run_suite(name, options), names))
    for name, verdict in zip(names, verdicts, strict=True):
        say(f"{name} {verdict}")
    if all(verdict.startswith("skipped") for verdict in verdicts):
        return SKIPPED
    return int(any(verdict.startswith("FAILED") for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
