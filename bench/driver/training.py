"""PyTorch's training steps in processes that share a GPU, over Tutti, NCCL and Gloo."""

import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path

from .on_gpu import on_gpu
from .page import Block, Target, number, table
from .samples import KIB, Samples
from .session import Failure, Session, Unavailable, Work

RANK_PROGRAM = Path(__file__).resolve().parent.parent / "training_rank.py"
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


def steps(session: Session) -> Block:
    """a step of PyTorch's DDP and FSDP2, against Gloo and, with --against, NCCL"""
    if not session.redraw and not importlib.util.find_spec("torch"):
        raise Unavailable(f"{sys.executable} has no PyTorch")
    ranks = session.ranks(4)[0]
    device = on_gpu(session, "start", "threads", Work(2, [KIB], 0)).facts["device"]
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
