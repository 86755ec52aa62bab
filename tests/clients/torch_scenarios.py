"""PyTorch jobs that meet what a cluster has in store. cluster_test.py starts each by its name, and judges it."""

import contextlib
import ctypes
import hashlib
import json
import os
import struct
import subprocess
import sys
import threading
import time
import uuid

import pynvml
import torch
import torch.distributed as dist
from checks import watch_for_hang
from torch import nn
from torch.distributed.fsdp import fully_shard

MIB = 1 << 20
RANK, SIZE = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


def join() -> dist.ProcessGroup:
    """Gives a group that does not depend on Tutti."""
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    dist.all_reduce(torch.ones(1, device="cuda"))
    torch.cuda.synchronize()
    return dist.new_group(backend="gloo")


def report(**facts: object) -> None:
    print(json.dumps({"rank": RANK, **facts}) + "\n", end="", flush=True)


def let_every_rank_map(tensor: torch.Tensor, side: dist.ProcessGroup) -> None:
    """The last rank to call maps the buffers of the others."""
    for leader in range(SIZE):
        tensor.fill_(1)
        torch.cuda.synchronize()
        dist.barrier(side)
        time.sleep(0.03 * (leader == RANK))
        dist.all_reduce(tensor)
        assert tensor.max().item() == tensor[:: 1 << 16].min().item() == SIZE


def free_and_allocate_more() -> None:
    """First all ranks together, and then one while the others wait for it in a call."""
    side = join()
    dist.barrier(side)
    share = torch.cuda.mem_get_info()[0] // SIZE // 4
    for late in (0.0, 0.5 * (RANK == 0)):
        dist.barrier(side)
        tensor = torch.empty(int(0.65 * share), device="cuda")
        let_every_rank_map(tensor, side)
        time.sleep(late)
        del tensor
        torch.cuda.empty_cache()
        tensor = torch.empty(int(0.92 * share), device="cuda")
        dist.barrier()
        del tensor
        torch.cuda.empty_cache()
    report(done=True)


def leave_a_peer_something_to_unmap(side: dist.ProcessGroup) -> torch.Tensor:
    tensor = torch.empty(16 * MIB, device="cuda")
    let_every_rank_map(tensor, side)
    return tensor


def free_while_a_peer_is_busy() -> None:
    """Rank 0 has a stream that waits for its CPU, and then a capture under way, while rank 1 frees what it maps."""
    side = join()
    flag, held = torch.zeros(1, dtype=torch.int32).pin_memory(), torch.cuda.Stream()
    counter = torch.zeros(1, device="cuda").add_(0)
    graph = torch.cuda.CUDAGraph()
    for captures in (False, True):
        tensor = leave_a_peer_something_to_unmap(side)
        if RANK == 1:
            dist.barrier(side)
            del tensor
            torch.cuda.empty_cache()
        elif captures:
            with torch.cuda.graph(graph):
                dist.barrier(side)
                time.sleep(0.5)
                counter.add_(1)
            graph.replay()
        else:
            stream, address = ctypes.c_void_p(held.cuda_stream), ctypes.c_void_p(flag.data_ptr())
            assert ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2(stream, address, 1, 0) == 0
            dist.barrier(side)
            time.sleep(0.5)
            counter.add_(1)
            flag[0] = 1
        torch.cuda.synchronize()
        dist.barrier(side)
    report(done=counter.item() == 2 * (RANK == 0))


def call_groups_in_opposite_orders() -> None:
    join()
    groups = [dist.new_group(), dist.new_group()]
    tensors = [torch.ones(MIB, device="cuda") for _ in groups]
    for group, tensor in zip(groups, tensors, strict=True):
        dist.all_reduce(tensor, group=group)
    for _ in range(10):
        order = (RANK % 2, 1 - RANK % 2)
        for work in [dist.all_reduce(tensors[which], group=groups[which], async_op=True) for which in order]:
            work.wait()
    report(done=all(tensor.eq(SIZE**11).all().item() for tensor in tensors))


def forget_set_device() -> None:
    dist.init_process_group("nccl")
    dist.all_reduce(torch.ones(1, device="cuda"))
    report(done=True)


def ask_the_driver() -> list[object]:
    """Gives the current device's index, UUID and bus id."""
    driver, device, found = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    raw, bus = ctypes.create_string_buffer(16), ctypes.create_string_buffer(32)
    assert driver.cuDeviceGetCount(ctypes.byref(found)) == 0 and found.value == torch.cuda.device_count()
    assert driver.cuCtxGetDevice(ctypes.byref(device)) == 0
    assert driver.cuDeviceGetUuid_v2(raw, device) == driver.cuDeviceGetPCIBusId(bus, 32, device) == 0
    assert driver.cuDeviceGetByPCIBusId(ctypes.byref(found), bus) == 0 and found.value == device.value
    return [device.value, f"GPU-{uuid.UUID(bytes=raw.raw)}", bus.value.decode()]


def describe_device() -> None:
    side = join()
    properties = torch.cuda.get_device_properties()
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{properties.uuid}")
    status = subprocess.check_output([os.environ["TUTTI_PROGRAM"], "status", "--json", "-p", str(os.getpid())])
    own = json.loads(status)["jobs"][0]["communicators"][0]["ranks"][RANK]
    index = pynvml.nvmlDeviceGetIndex(handle)
    query = ["nvidia-smi", f"--id={index}", "--query-gpu=index,uuid,pci.bus_id", "--format=csv,noheader"]
    smi = subprocess.check_output(query, text=True).strip().split(", ")
    report(
        host=own["host"],
        cuda=[
            torch.cuda.current_device(),
            f"GPU-{properties.uuid}",
            f"{properties.pci_domain_id:04X}:{properties.pci_bus_id:02X}:00.0",
        ],
        driver=ask_the_driver(),
        nvml=[index, pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetPciInfo(handle).busId[4:]],
        smi=[int(smi[0]), smi[1], smi[2][4:]],
        status=[own["gpu"], own["gpu_uuid"], own["gpu_bus_id"]],
        name=pynvml.nvmlDeviceGetName(handle) == properties.name,
    )
    dist.barrier(side)


def use_libraries_that_have_their_own_runtime() -> None:
    """cuBLAS, cuBLASLt, cuDNN, cuFFT, cuSOLVER and CUPTI all start on a device that is not a real ordinal."""
    torch.cuda.set_device(3)
    ones = torch.ones(1, 1, 64, 64, device="cuda")
    square = ones[0, 0]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
        results = [
            square @ square,
            nn.functional.linear(square.half(), square.half(), square[0].half()),
            nn.functional.conv2d(ones, ones),
            torch.fft.fft(square[0]).real,
            torch.linalg.cholesky(4 * torch.eye(64, device="cuda")),
        ]
    report(largest=[round(result.max().item()) for result in results], device=ask_the_driver()[0])


def allocate_in_every_way() -> None:
    """Gives, for each way to allocate 640 MiB: its result, the MiB charged, a second try's result, and the MiB left."""
    torch.cuda.set_device(1)
    torch.cuda.synchronize()
    driver, runtime = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(f"libcudart.so.{torch.version.cuda.split('.')[0]}")
    width, height, size = ctypes.c_size_t(20 << 10), ctypes.c_size_t(8 << 10), ctypes.c_size_t(640 * MIB)
    row, pitch = ctypes.c_size_t(4 * width.value), ctypes.byref(ctypes.c_size_t())
    one_float, runtimes_float = (0x20, 1), struct.pack("5i", 32, 0, 0, 0, 2)
    flat = struct.pack("2N2I", width.value, height.value, *one_float)
    solid = struct.pack("3N3I", 1024, 1024, 160, *one_float, 0)
    ways = [
        (driver.cuMemAlloc_v2, [size], driver.cuMemFree_v2),
        (driver.cuMemAllocManaged, [size, 1], driver.cuMemFree_v2),
        (driver.cuMemAllocPitch_v2, [pitch, row, height, 4], driver.cuMemFree_v2),
        (driver.cuMemAllocAsync, [size, None], driver.cuMemFreeAsync),
        (driver.cuArrayCreate_v2, [flat], driver.cuArrayDestroy),
        (driver.cuArray3DCreate_v2, [solid], driver.cuArrayDestroy),
        (driver.cuMipmappedArrayCreate, [solid, 1], driver.cuMipmappedArrayDestroy),
        (runtime.cudaMalloc, [size], runtime.cudaFree),
        (runtime.cudaMallocManaged, [size, 1], runtime.cudaFree),
        (runtime.cudaMallocPitch, [pitch, row, height], runtime.cudaFree),
        (runtime.cudaMallocAsync, [size, None], runtime.cudaFreeAsync),
        (runtime.cudaMallocAsync_ptsz, [size, None], runtime.cudaFreeAsync_ptsz),
        (runtime.cudaMallocArray, [runtimes_float, width, height, 0], runtime.cudaFreeArray),
    ]
    outcomes, before = {}, torch.cuda.mem_get_info()[0]
    for allocate, arguments, free in ways:
        first, second = ctypes.c_void_p(), ctypes.c_void_p()
        outcome = [allocate(ctypes.byref(first), *arguments), (before - torch.cuda.mem_get_info()[0]) // MIB]
        outcome.append(allocate(ctypes.byref(second), *arguments))
        free(first, None)  # Those that take no stream ignore it.
        runtime.cudaGetLastError()
        outcomes[allocate.__name__] = [*outcome, (before - torch.cuda.mem_get_info()[0]) // MIB]
    report(outcomes=outcomes)


def overspend() -> None:
    """Rank 1 asks for more than a virtual GPU has, while the card has plenty."""
    side = join()
    kept = [torch.empty(3 << 30, dtype=torch.uint8, device="cuda")]
    try:
        kept.append(torch.empty((2 << 30) if RANK == 1 else MIB, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError:
        torch.cuda.empty_cache()
    dist.barrier(side)
    free, total = torch.cuda.mem_get_info()
    totals = [total, torch.cuda.get_device_properties().total_memory]
    report(allocations=len(kept), free=free, totals=totals, used=torch.cuda.device_memory_used())


def mismatch_sizes() -> None:
    join()
    report(start=time.time())
    # The rank that finds it lives on, so that PyTorch's watchdog has to end the job.
    with contextlib.suppress(dist.DistBackendError):
        dist.all_reduce(torch.ones(8 + RANK, device="cuda"))
    threading.Event().wait()


def stall() -> None:
    """Each rank waits for the other in a different group, where Python cannot act on a signal."""
    join()
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        dist.all_reduce(torch.ones(8, device="cuda"), group=group)
    dist.all_reduce(torch.ones(8, device="cuda"), group=groups[RANK])
    report(start=time.time())
    torch.cuda.synchronize()


def train() -> None:
    """Gives the bits of the weights, and the time that the steps took, under DDP and under FSDP2."""
    join()
    digest, seconds = hashlib.sha256(), 0.0
    for sharded in (False, True):
        torch.manual_seed(0)
        blocks = [nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)) for _ in range(4)]
        model = nn.Sequential(*blocks).cuda()
        for module in (*blocks, model) if sharded else ():
            fully_shard(module)
        model = model if sharded else nn.parallel.DistributedDataParallel(model, bucket_cap_mb=4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        inputs = torch.randn(256, 512, generator=torch.Generator().manual_seed(RANK)).cuda()
        for step in range(150):
            if step == 2:
                torch.cuda.synchronize()
                seconds -= time.perf_counter()
            optimizer.zero_grad()
            (model(inputs) - inputs).square().mean().backward()
            optimizer.step()
        torch.cuda.synchronize()
        seconds += time.perf_counter()
        for weight in model.parameters():
            digest.update((weight.to_local() if sharded else weight).detach().cpu().numpy().tobytes())
    report(bits=digest.hexdigest(), seconds=seconds)


if __name__ == "__main__":
    watch_for_hang(float(os.environ.get("CHECK_SECONDS", "60")))
    globals()[sys.argv[1]]()
    if dist.is_initialized():
        dist.destroy_process_group()
