"""PyTorch with four virtual GPUs in one process. run_clients.py starts it."""

import ctypes
import gc
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from checks import Job, expect, expect_tutti, watch_for_hang
from torch_world import expect_close, expect_equal, values

DEVICES = [f"cuda:{index}" for index in range(4)]
NCCL_FLOAT32, NCCL_SUM = 7, 0


def chain(device: str) -> torch.Tensor:
    """PyTorch's kernels between those of cuBLAS and cuDNN, all on the null stream, each needing the one before."""
    generator = torch.Generator().manual_seed(0)
    matrix = (torch.randn(512, 512, generator=generator) / 32).to(device)
    weights = (torch.randn(8, 8, 3, 3, generator=generator) / 16).to(device)
    state = matrix
    for _ in range(6):
        if device != "cpu":
            with torch.cuda.device(device):
                torch.cuda._sleep(2_000_000)  # Whatever is out of order now overtakes.
        state = (state + 0.1) @ matrix
        state = torch.conv2d(state.tanh().view(8, 8, 64, 64), weights, padding=1).reshape(512, 512)
    return state


def counted_before_cuda_starts() -> None:
    expect_tutti()
    expect(torch.cuda.device_count() == 4, f"NVML counts {torch.cuda.device_count()}")
    expect(not torch.cuda.is_initialized(), "counting started CUDA")
    expect(torch._C._cuda_getDeviceCount() == 4, "the runtime counts otherwise")
    expect(all(torch.cuda.get_device_properties(device).total_memory > 0 for device in DEVICES), "properties")


def one_device_in_use() -> None:
    expect_close(chain("cuda:3"), chain("cpu"), "cuda:3")


def several_devices_in_use() -> None:
    expected = chain("cpu")
    for device, result in [(device, chain(device)) for device in DEVICES]:
        expect_close(result, expected, device)


def copies_between_devices() -> None:
    data = values(0, 1 << 20).to(DEVICES[0])
    for device in DEVICES[1:]:
        data = data.to(device) + 1
    expect_equal(data, values(0, 1 << 20) + 3, "after three hops")


def pointers_know_their_device() -> None:
    for device in DEVICES:
        tensor = torch.ones(8, device=device)

        class Foreign:
            __cuda_array_interface__ = tensor.__cuda_array_interface__

        # PyTorch asks the runtime where the memory is, and copies it if that is not where it is wanted.
        expect(torch.as_tensor(Foreign(), device=device).data_ptr() == tensor.data_ptr(), device)


def graph_on_another_device() -> None:
    with torch.cuda.device(2):
        data = torch.zeros(64, device="cuda") + 1
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            data += 1
        for _ in range(3):
            graph.replay()
        expect_equal(data, torch.full((64,), 4), "after three replays")


def data_parallel() -> None:
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(32, 32).to(DEVICES[0]), torch.randn(16, 32).to(DEVICES[0])
    gradients = []
    for module in (model, torch.nn.DataParallel(model)):
        model.zero_grad()
        module(inputs).square().sum().backward()
        gradients.append(model.weight.grad.clone())
    expect_close(gradients[1], gradients[0], "gradient")


def pending_collective_blocks_no_other_device() -> None:
    nccl, pointer = ctypes.CDLL("libnccl.so.2"), ctypes.c_void_p
    communicators = (pointer * 4)()
    if status := nccl.ncclCommInitAll(communicators, 4, None):
        raise RuntimeError(f"ncclCommInitAll returned {status}")
    tensors = [values(rank, 1001).to(device) for rank, device in enumerate(DEVICES)]

    def busy_work() -> torch.Tensor:
        result = chain(DEVICES[3]).cpu()
        torch.cuda.synchronize()
        torch.empty(64 << 20, device=DEVICES[3])
        torch.cuda.empty_cache()
        return result

    def rank_thread(rank: int) -> None:
        torch.cuda.set_device(rank)
        data, count = pointer(tensors[rank].data_ptr()), ctypes.c_size_t(1001)
        if rank == 3:
            time.sleep(0.3)
            expect_close(busy_work(), expected, "work beside the pending collective")
        status = nccl.ncclAllReduce(data, data, count, NCCL_FLOAT32, NCCL_SUM, pointer(communicators[rank]), None)
        expect(status == 0, f"ncclAllReduce returned {status}")
        torch.cuda.synchronize()

    # A kernel's first launch waits for the whole context, so the last rank's thread first does its work once alone.
    with ThreadPoolExecutor(3) as others:
        torch.cuda.set_device(3)
        gc.collect()  # Emptying the cache would later wait for the devices that earlier garbage is on.
        expected = busy_work()
        early = [others.submit(rank_thread, rank) for rank in range(3)]
        rank_thread(3)
        for future in early:
            future.result()
    for tensor in tensors:
        expect_equal(tensor, sum(values(rank, 1001) for rank in range(4)), str(tensor.device))
    expect(all(nccl.ncclCommDestroy(pointer(each)) == 0 for each in communicators), "ncclCommDestroy")


CHECKS = [
    counted_before_cuda_starts,
    one_device_in_use,
    several_devices_in_use,
    copies_between_devices,
    pointers_know_their_device,
    graph_on_another_device,
    data_parallel,
    pending_collective_blocks_no_other_device,
]

if __name__ == "__main__":
    watch_for_hang()
    torch.backends.cudnn.allow_tf32 = False
    sys.exit(Job(Path(sys.argv[1])).run(CHECKS))
