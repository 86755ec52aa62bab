"""One rank of the PyTorch checks. run_clients.py starts it under torchrun."""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from checks import Job, expect, expect_tutti, watch_for_hang
from torch_collectives import EAGER_CHECKS, graph_capture
from torch_training import TRAINING_CHECKS
from torch_world import World


def runs_on_tutti(world: World) -> None:
    world.need_gpu()
    expect_tutti()
    expect(torch.cuda.device_count() == world.size, f"{torch.cuda.device_count()} devices")
    expect(torch.ones(1, device="cuda").device.index == world.rank, "the current device is not the rank's")
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    if "expandable" in settings:
        segments = torch.cuda.memory_snapshot()
        expect(segments and all(segment["is_expandable"] for segment in segments), "segments are not expandable")
    backend = torch.cuda.get_allocator_backend()
    expect((backend == "cudaMallocAsync") == ("cudaMallocAsync" in settings), f"the allocator is {backend}")


def shut_down(_: World) -> None:
    dist.destroy_process_group()
    expect(not dist.is_initialized(), "the process group is still there")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cpu", action="store_true", help="use Gloo, to check the checks")
    parser.add_argument("--lazy", action="store_true", help="make communicators on first use, and not by splitting")
    options = parser.parse_args()
    watch_for_hang()
    job = Job(options.folder)
    world = World(job.rank, job.size, torch.device("cpu" if options.cpu else f"cuda:{os.environ['LOCAL_RANK']}"))
    if options.cpu:
        dist.init_process_group("gloo")
    else:
        torch.cuda.set_device(world.device)
        dist.init_process_group("nccl", device_id=None if options.lazy else world.device)
    return job.run([runs_on_tutti, *EAGER_CHECKS, *TRAINING_CHECKS, graph_capture, shut_down], world)


if __name__ == "__main__":
    sys.exit(main())
