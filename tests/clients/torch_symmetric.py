"""One rank of the checks of PyTorch's NCCL symmetric memory. run_clients.py starts it."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric
from checks import Job, expect, expect_tutti, watch_for_hang
from torch_world import World, expect_equal, values

COUNT = 4096


def shared(world: World, salt: int):
    tensor = symmetric.empty(COUNT, dtype=torch.float32, device=world.device).copy_(world.mine(COUNT, salt))
    handle = symmetric.rendezvous(tensor, dist.group.WORLD.group_name)
    settle()
    return tensor, handle


def settle() -> None:
    torch.cuda.synchronize()
    dist.barrier()


def uses_tutti(world: World) -> None:
    expect_tutti()
    expect(symmetric.get_backend(world.device) == "NCCL", "the back end is not NCCL")


def reads_its_peers(world: World) -> None:
    _, handle = shared(world, 1)
    for peer in range(world.size):
        expect_equal(handle.get_buffer(peer, (COUNT,), torch.float32), values(peer, COUNT, 1), f"buffer of {peer}")
    settle()


def all_reduce_on_a_window(world: World) -> None:
    tensor, _ = shared(world, 2)
    dist.all_reduce(tensor)
    expect_equal(tensor, world.everyones(COUNT, 2).sum(0), "sum")


def all_reduce_in_pytorchs_kernel(world: World) -> None:
    tensor, _ = shared(world, 3)
    total = torch.ops.symm_mem.one_shot_all_reduce(tensor, "sum", dist.group.WORLD.group_name)
    expect_equal(total, world.everyones(COUNT, 3).sum(0), "sum")


def put_with_signal(world: World) -> None:
    tensor, _ = shared(world, 4)
    if world.rank == 1:
        torch.ops.symm_mem.nccl_put_with_signal(tensor, 7, 0)
    if world.rank == 0:
        torch.ops.symm_mem.nccl_wait_for_signal(tensor, 7)
        expect_equal(tensor, values(1, COUNT, 4), "what was put")
    settle()


def get(world: World) -> None:
    tensor, _ = shared(world, 5)
    if world.rank == 0:
        torch.ops.symm_mem.nccl_get(tensor, 1)
        expect_equal(tensor, values(1, COUNT, 5), "what was got")
    settle()


def registered_pool(world: World) -> None:
    backend = dist.group.WORLD._get_backend(world.device)
    for as_windows in (False, True):
        pool = torch.cuda.MemPool(symmetric.get_mempool_allocator(world.device))
        with torch.cuda.use_mem_pool(pool):
            tensor = world.mine(1 << 20, 6)
        backend.register_mem_pool(pool, symm=as_windows)
        dist.all_reduce(tensor)
        expect_equal(tensor, world.everyones(1 << 20, 6).sum(0), f"sum with symm={as_windows}")
        backend.deregister_mem_pool(pool)
        del tensor, pool


def shut_down(_: World) -> None:
    dist.destroy_process_group()


def main() -> int:
    watch_for_hang()
    job = Job(Path(sys.argv[1]))
    world = World(job.rank, job.size, torch.device("cuda", job.rank))
    symmetric.set_backend("NCCL")
    torch.cuda.set_device(world.device)
    rendezvous = f"file://{job.folder}/store"
    dist.init_process_group("nccl", rendezvous, rank=job.rank, world_size=job.size, device_id=world.device)
    dist.all_reduce(torch.ones(1, device=world.device))
    windows = [reads_its_peers, all_reduce_on_a_window, all_reduce_in_pytorchs_kernel, put_with_signal, get]
    return job.run([uses_tutti, *windows, registered_pool, shut_down], world)


if __name__ == "__main__":
    sys.exit(main())
