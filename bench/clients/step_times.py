#!/usr/bin/env python3
"""Step times of DDP and FSDP2 with several processes on one GPU, over Tutti, another NCCL and Gloo.

Each time is the median over steps of the mean over ranks. "alone" is the same processes training without
communicating. Losses are compared with those of one process that trains on the whole batch.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

MODES = ("alone", "DDP", "FSDP2")
TOLERANCE = 0.01  # Of the distance that the reference loss falls.


@dataclass(frozen=True)
class Side:
    backend: str
    steps: int
    launcher_flags: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    device: str = "cuda:0"


def choose_sides(options: argparse.Namespace) -> dict[str, Side]:
    """Tutti's launcher starts every side's ranks; `env` then takes the drop-in away from the others."""
    sides = {
        "tutti": Side("nccl", options.steps, ("--gpus", str(options.ranks)), device="cuda:{rank}"),
        "gloo": Side("gloo", options.slow_steps, variables=("LD_PRELOAD=",), device="cpu" if options.cpu else "cuda:0"),
    }
    if options.nccl:
        variables = (f"LD_PRELOAD={options.nccl.resolve(strict=True)}", "NCCL_MULTI_RANK_GPU_ENABLE=1")
        sides["nccl"] = Side("nccl", options.slow_steps, variables=variables)
    wanted = ["gloo"] if options.cpu else options.only or list(sides)
    return {name: sides[name] for name in wanted}


def measure(name: str, side: Side, options: argparse.Namespace) -> bool:
    command = [options.tutti, "run", "-n", str(options.ranks), *side.launcher_flags, "--", "env", *side.variables]
    command += [sys.executable, str(Path(__file__).with_name("training_rank.py")), "--backend", side.backend]
    command += [f"--device={side.device}", f"--steps={side.steps}", f"--width={options.width}"]
    command += [f"--timeout={options.timeout}"]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    finished = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    results = {
        row["mode"]: row for row in (json.loads(line) for line in finished.stdout.splitlines() if line[:1] == "{")
    }
    good = finished.returncode == 0
    for mode in MODES:
        if mode not in results:
            print(f"{name:12} {mode:6} did not finish (exit status {finished.returncode})", flush=True)
            good = False
            continue
        row = results[mode]
        right = row.get("error", 0) <= TOLERANCE and (row["library"] == "Tutti") == (name == "tutti")
        check = f"loss error {row['error']:.1e}" if "error" in row else ""
        verdict = "" if right else "WRONG"
        print(
            f"{row['library']:12} {mode:6} {row['milliseconds']:9.1f} ms  {side.steps} steps  {check} {verdict}",
            flush=True,
        )
        good = good and right
    return good


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tutti", help="the path of bin/tutti")
    parser.add_argument("--nccl", type=Path, help="another libnccl.so.2, of a version that lets ranks share a GPU")
    parser.add_argument("--only", nargs="+", choices=("tutti", "nccl", "gloo"))
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--width", type=int, default=512, help="the transformer's width, a multiple of 8")
    parser.add_argument("--steps", type=int, default=20, help="timed steps for Tutti")
    parser.add_argument("--slow-steps", type=int, default=3, help="timed steps for the others")
    parser.add_argument("--timeout", type=float, default=90, help="seconds for each side")
    parser.add_argument("--cpu", action="store_true", help="run only Gloo, on the CPU, to check the benchmark")
    options = parser.parse_args()
    if options.only and "nccl" in options.only and not options.nccl:
        parser.error("--only nccl needs --nccl")
    outcomes = [measure(name, side, options) for name, side in choose_sides(options).items()]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
