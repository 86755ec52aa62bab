"""PyTorch's training steps in processes that share a GPU: against no communication, and against NCCL and Gloo."""

import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path

from .on_gpu import on_gpu
from .page import ABSENT, Block, Target, number, table
from .samples import KIB, MIB, Comparison, Samples
from .session import Failure, Session, Unavailable, Work

RANK_PROGRAM = Path(__file__).resolve().parent.parent / "training_rank.py"
STEP_PROGRAM = RANK_PROGRAM.with_name("step_rank.py")
MODES = ("DDP", "FSDP2")
TOLERANCE = 0.01  # Of the distance that the reference loss falls.


@dataclass(frozen=True)
class Side:
    library: str
    backend: str
    steps: int
    launcher_flags: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    device: str = "cuda:0"


def train(session: Session, side: Side, ranks: int) -> Samples:
    """Tutti's launcher starts every side's ranks, and `env` then takes the drop-in away from the others."""
    command = [str(session.build / "bin" / "tutti"), "run", "-n", str(ranks), *side.launcher_flags, "--"]
    command += ["env", *side.variables, sys.executable, "-B", str(RANK_PROGRAM)]
    flags = [f"--backend={side.backend}", f"--device={side.device}", f"--steps={side.steps}"]
    samples = session.record(f"{ranks} processes, {side.library}", command, flags)
    if not samples.facts["version"].startswith(side.library):
        raise Failure(f"PyTorch loaded {samples.facts['version']} in place of {side.library}")
    for mode in MODES:
        if not samples.figure(f"{mode} error") <= TOLERANCE:
            raise Failure(f"{side.library} gave a wrong loss with {mode}")
    return samples


def find_device(session: Session) -> str:
    if not session.redraw and not importlib.util.find_spec("torch"):
        raise Unavailable(f"{sys.executable} has no PyTorch")
    return on_gpu(session, "start", "threads", Work(2, [KIB], 0)).facts["device"]


SMALL_CALL, LARGE_CALL = f"call:{4 * KIB}", f"call:{256 * MIB}"
# Each comparison's title, the floor that it is timed against, and the target for their ratio.
STEPS = {
    SMALL_CALL: ("4 KiB call with `async_op=True`", "one without", 1.1),
    "ddp:big": ("Big DDP", "no communication", 1.2),
    "fsdp:big": ("Big FSDP2", "the fake group", 1.05),
    "fsdp:small": ("Small FSDP2", "the fake group", None),
    "churn:big": ("Big FSDP2 with `empty_cache()`", "the fake group", 1.2),
    "ddp:conv": ("Convolutional DDP", "no communication", None),
    "fsdp:conv": ("Convolutional FSDP2", "the fake group", None),
}


def compare_steps(
    session: Session, ranks: int, allocator: str, names: list[str], hosts: int = 1
) -> dict[str, Comparison]:
    command = [str(session.build / "bin" / "tutti"), "run", "-n", str(ranks), "--gpus", str(ranks // hosts)]
    command += ["--hosts", str(hosts), "--"] if hosts > 1 else ["--"]
    command += [sys.executable, "-B", str(STEP_PROGRAM)]
    samples = session.record(f"{ranks} processes, {allocator}", command, names, {"PYTORCH_CUDA_ALLOC_CONF": allocator})
    return {comparison.collective: comparison for comparison in samples.comparisons}


def steps(session: Session) -> Block:
    """PyTorch's DDP and FSDP2 against the same steps with no communication, and with each of its allocators"""
    device = find_device(session)
    first, *others = session.ranks(4, 2, 8)
    usual = compare_steps(session, first, "backend:native", [*STEPS, LARGE_CALL])
    by_ranks = {first: usual} | {each: compare_steps(session, each, "backend:native", [*STEPS][:4]) for each in others}
    expandable = compare_steps(session, first, "expandable_segments:True", ["ddp:big", "fsdp:big"])
    pooled = compare_steps(session, first, "backend:cudaMallocAsync", [LARGE_CALL])

    targets = [
        Target(f"{title}, over {floor}", most, usual[name].ratio("Tutti", "floor"), at_most=True)
        for name, (title, floor, most) in STEPS.items()
        if most
    ]
    targets.append(Target("Small FSDP2", 45, 1e3 * usual["fsdp:small"].time("Tutti"), " ms", at_most=True))
    for name, comparison in expandable.items():
        ratio = comparison.time("Tutti") / usual[name].time("Tutti")
        targets.append(Target(f"{STEPS[name][0]} with expandable segments, over without", 1.1, ratio, at_most=True))
    ratio = pooled[LARGE_CALL].time("floor") / usual[LARGE_CALL].time("floor")
    targets.append(Target("256 MiB all-reduce in `cudaMallocAsync` memory, over mapped", 5, ratio, at_most=True))

    def cell(comparison: Comparison | None) -> str:
        if comparison is None:
            return ABSENT
        return f"{number(1e3 * comparison.time('Tutti'))} ({comparison.ratio('Tutti', 'floor'):.2f}x)"

    counts = sorted(by_ranks)
    rows = (
        (title, floor, *(cell(by_ranks[each].get(name)) for each in counts))
        for name, (title, floor, _) in STEPS.items()
    )
    heading = ("Step (ms)", "Over", *(f"{each} processes" for each in counts))
    return Block(f"processes on 1 {device}. The first table is for {first}.", targets, [table(heading, rows)])


def steps_across_hosts(session: Session) -> Block:
    """the big DDP and FSDP2 steps on two pretend hosts of two processes"""
    device = find_device(session)
    limits = {"ddp:big": 450, "fsdp:big": 700}
    comparisons = compare_steps(session, 4, "backend:native", [*limits], hosts=2)
    targets = [
        Target(STEPS[name][0], most, 1e3 * comparisons[name].time("Tutti"), " ms", at_most=True)
        for name, most in limits.items()
    ]
    rows = (
        (STEPS[name][0], *(number(1e3 * each.time(variant)) for variant in ("Tutti", "floor")))
        for name, each in comparisons.items()
    )
    heading = ("Step (ms)", "Across hosts", "With no communication")
    return Block(f"2 pretend hosts of 2 processes on 1 {device}.", targets, [table(heading, rows)])


def peer_steps(session: Session) -> Block:
    """a step of PyTorch's DDP and FSDP2, against Gloo and, with --against, NCCL"""
    ranks = session.ranks(4)[0]
    device = find_device(session)
    sides = [Side("Tutti", "nccl", 20, ("--gpus", str(ranks)), device="cuda:{rank}")]
    if session.against:
        variables = (f"LD_PRELOAD={session.against}", "NCCL_MULTI_RANK_GPU_ENABLE=1")
        sides.append(Side("NCCL", "nccl", 3, variables=variables))
    sides.append(Side("Gloo", "gloo", 3, variables=("LD_PRELOAD=",)))
    results = {side.library: train(session, side, ranks) for side in sides}

    ours = results["Tutti"]
    targets = [
        Target(f"{mode}, over NCCL", 1.4, results["NCCL"].figure(mode) / ours.figure(mode))
        for mode in MODES
        if "NCCL" in results
    ]
    rows = ((mode, *(number(1e3 * each.figure(mode)) for each in results.values())) for mode in MODES)
    alone = number(1e3 * ours.figure("alone"))
    caption = f"{ranks} processes on 1 {device}. With no communication a step takes {alone} ms."
    return Block(caption, targets, [table(("Step (ms)", *(each.facts["version"] for each in results.values())), rows)])
