#!/usr/bin/env python3
"""Runs a folder of nccl-tests programs on Tutti, over every type and operator, and checks what they print."""

import argparse
import os
import re
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from checks import NCCL_VERSION
from launches import SKIPPED, has_gpu, launch, say

RANKS = 4
TYPES = 10  # And two fp8 types from Hopper on.
# For each mode: whether it needs mpirun, and its flags.
MODES = {
    "gpus": (False, f"-g {RANKS}"),
    "mpirun": (True, ""),
    "threads": (False, f"-t {RANKS}"),
    "graph": (False, f"-g {RANKS} -G 2"),
    "null-stream": (False, f"-g {RANKS} -y 1"),
    "mpirun-graph": (True, "-G 2"),
    "threads-graph": (False, f"-t {RANKS} -G 2"),
}
# Open MPI only carries the unique id and barriers here, so it is kept from probing fabrics and from starting a daemon.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_ess_singleton_isolated": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
}


def is_integer_average(row: list[str]) -> bool:
    """nccl-tests expects the sum to wrap before it is divided, and so counts the exact mean as wrong."""
    return len(row) >= 12 and "int" in row[2] and row[3] == "avg"


def fault_in(lines: list[str], status: int | None) -> str | None:
    """What is wrong with a run. A result row ends with time, two bandwidths and wrong values, twice."""
    text = "\n".join(lines)
    rows = [line.split() for line in lines if re.match(r"\s*\d+\s+\d+\s+[a-z]", line)]
    wrong = [row for row in rows if len(row) < 12 or row[-5] != "0" or row[-1] not in ("0", "N/A")]
    excused = any(map(is_integer_average, wrong))
    wrong = [row for row in wrong if not is_integer_average(row)]
    if status is None:
        return "out of time"
    if f"nccl-library={NCCL_VERSION}" not in text:
        return f"the library is not version {NCCL_VERSION}"
    if (ranks := len(re.findall(r"^#\s+Rank\s+\d+", text, re.MULTILINE))) != RANKS:
        return f"{ranks} ranks took part"
    if wrong:
        return f"{len(wrong)} of {len(rows)} rows are wrong or cut short, first: {' '.join(wrong[0])}"
    if not re.search(r"Out of bounds values\s*: " + (r"\d+ FAILED" if excused else "0 OK"), text):
        return "its count of values out of bounds is missing, or at odds with its rows"
    if status and not excused:
        return f"exit status {status}"
    if (types := len({row[2] for row in rows})) < TYPES:
        return f"only {types} types ran"
    return None


def library_path() -> dict[str, str]:
    """The programs carry no path to the CUDA runtime."""
    nvcc = shutil.which("nvcc")
    folders = [os.environ.get("LD_LIBRARY_PATH"), nvcc and str(Path(nvcc).resolve().parent.parent / "lib64")]
    return {"LD_LIBRARY_PATH": ":".join(filter(None, folders))}


def run_one(program: Path, mode: str, options: argparse.Namespace, deadline: float) -> str:
    needs_mpirun, flags = MODES[mode]
    label, start = f"{program.name} {mode}", time.monotonic()
    if needs_mpirun and not (shutil.which("mpirun") and b"MPI_Init" in program.read_bytes()):
        say(f"skip {label}: needs mpirun and a build with MPI=1")
        return "skipped"
    if start > deadline:
        return "not started"
    command = [options.tutti, "run", "-n", "1", "--gpus", str(RANKS), "--"]
    command += ["mpirun", "-np", str(RANKS)] if needs_mpirun else []
    command += [str(program), *f"-d all -o all -w 1 -n 2 {options.sizes} {flags}".split()]
    lines: list[str] = []
    status = launch(command, OPEN_MPI | library_path(), options.timeout, lines.append)
    if fault := fault_in(lines, status):
        say("\n    ".join([f"FAIL {label}: {fault}", *[line for line in lines if line.strip("# ")][-4:]]))
        return "failed"
    say(f"ok   {label} ({time.monotonic() - start:.1f} s)")
    return "passed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tutti", help="the path of bin/tutti")
    parser.add_argument("folder", nargs="?", default=os.environ.get("NCCL_TESTS_DIR"), help="default: $NCCL_TESTS_DIR")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--only", nargs="+", metavar="COLLECTIVE", help="such as all_reduce (default: all)")
    parser.add_argument("--sizes", default="-b 256 -e 1M -f 64", help="nccl-tests' flags (default: %(default)s)")
    parser.add_argument("--jobs", type=int, default=1, help="programs to run at once")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for a program")
    parser.add_argument("--budget", type=float, default=float("inf"), help="seconds after which nothing more starts")
    options = parser.parse_args()
    if not options.folder or not has_gpu():
        say("skipped: needs a GPU, and a folder of nccl-tests programs in NCCL_TESTS_DIR")
        return SKIPPED
    programs = sorted(Path(options.folder).resolve().glob("*_perf"))
    programs = [each for each in programs if not options.only or each.name.removesuffix("_perf") in options.only]
    if not programs:
        parser.error(f"no such *_perf programs in {options.folder}")
    deadline = time.monotonic() + options.budget
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = [pool.submit(run_one, each, mode, options, deadline) for mode in options.modes for each in programs]
    outcomes = [run.result() for run in runs]
    say(", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in sorted(set(outcomes))))
    if set(outcomes) == {"skipped"}:
        return SKIPPED
    return int("failed" in outcomes or "not started" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
