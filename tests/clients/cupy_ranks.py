"""One rank of the CuPy checks. run_clients.py starts it under `tutti run -n`."""

import ast
import sys
from pathlib import Path

import cupy
import numpy as np
from checks import NCCL_VERSION, Job, expect, expect_tutti, watch_for_hang
from cupy.cuda import nccl

COUNT = 100_003
FLOAT, SUM, NULL_STREAM = nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0


def inputs(job: Job, count: int = COUNT) -> np.ndarray:
    """A row for each rank."""
    return np.random.default_rng(count).integers(13, size=(job.size, count)).astype(np.float32)


def blank(count: int = COUNT) -> cupy.ndarray:
    return cupy.asarray(np.full(count, -1, np.float32))


def expect_equal(actual: cupy.ndarray, expected: np.ndarray, what: str) -> None:
    expect(np.array_equal(actual.get(), expected.ravel()), what)


def runs_on_tutti(job: Job, communicator: nccl.NcclCommunicator) -> None:
    expect_tutti()
    expect(nccl.get_version() == NCCL_VERSION, f"CuPy sees version {nccl.get_version()}")
    expect((communicator.rank_id(), communicator.size(), communicator.device_id()) == (job.rank, job.size, 0), "place")


def all_reduce(job: Job, communicator: nccl.NcclCommunicator) -> None:
    types = {np.float16: nccl.NCCL_FLOAT16, np.float64: nccl.NCCL_FLOAT64, np.int32: nccl.NCCL_INT32}
    for dtype, code in types.items():
        for reduce, operator in ((np.sum, SUM), (np.max, nccl.NCCL_MAX), (np.min, nccl.NCCL_MIN)):
            data = cupy.asarray(inputs(job)[job.rank].astype(dtype))
            communicator.allReduce(data.data.ptr, data.data.ptr, COUNT, code, operator, NULL_STREAM)
            expect_equal(data, reduce(inputs(job), axis=0), f"{reduce.__name__} of {dtype.__name__}")


def kinds_of_memory(job: Job, communicator: nccl.NcclCommunicator) -> None:
    stream = cupy.cuda.Stream(non_blocking=True)
    for name, allocate in (("managed", cupy.cuda.malloc_managed), ("pool", cupy.cuda.malloc_async)):
        with stream:
            data = cupy.ndarray(COUNT, np.float32, allocate(4 * COUNT))
            mine = inputs(job)[job.rank]
            data.set(mine)
            communicator.allReduce(data.data.ptr, data.data.ptr, COUNT, FLOAT, SUM, stream.ptr)
            expect_equal(data, inputs(job).sum(0), name)
    pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(4 * COUNT), np.float32, COUNT)
    for name, host in (("pinned", pinned), ("pageable", np.empty(COUNT, np.float32))):
        host[:] = inputs(job)[job.rank]
        communicator.allReduce(host.ctypes.data, host.ctypes.data, COUNT, FLOAT, SUM, stream.ptr)
        stream.synchronize()
        expect(np.array_equal(host, inputs(job).sum(0)), name)


def broadcast_and_reduce(job: Job, communicator: nccl.NcclCommunicator) -> None:
    data, result, root = cupy.asarray(inputs(job)[job.rank]), blank(), job.size - 1
    communicator.broadcast(data.data.ptr, result.data.ptr, COUNT, FLOAT, root, NULL_STREAM)
    expect_equal(result, inputs(job)[root], "broadcast")
    communicator.reduce(data.data.ptr, result.data.ptr, COUNT, FLOAT, SUM, root, NULL_STREAM)
    if job.rank == root:
        expect_equal(result, inputs(job).sum(0), "reduce")
    communicator.bcast(data.data.ptr, COUNT, FLOAT, 0, NULL_STREAM)
    expect_equal(data, inputs(job)[0], "bcast")


def all_gather(job: Job, communicator: nccl.NcclCommunicator) -> None:
    data, result = cupy.asarray(inputs(job)[job.rank]), blank(job.size * COUNT)
    communicator.allGather(data.data.ptr, result.data.ptr, COUNT, FLOAT, NULL_STREAM)
    expect_equal(result, inputs(job), "rows")


def reduce_scatter(job: Job, communicator: nccl.NcclCommunicator) -> None:
    everyones = inputs(job, job.size * COUNT)
    data, result = cupy.asarray(everyones[job.rank]), blank()
    communicator.reduceScatter(data.data.ptr, result.data.ptr, COUNT, FLOAT, SUM, NULL_STREAM)
    expect_equal(result, everyones.sum(0).reshape(job.size, COUNT)[job.rank], "sum")


def send_and_receive(job: Job, communicator: nccl.NcclCommunicator) -> None:
    data, result = cupy.asarray(inputs(job)[job.rank]), blank()
    nccl.groupStart()
    communicator.send(data.data.ptr, COUNT, FLOAT, (job.rank + 1) % job.size, NULL_STREAM)
    communicator.recv(result.data.ptr, COUNT, FLOAT, (job.rank - 1) % job.size, NULL_STREAM)
    nccl.groupEnd()
    expect_equal(result, inputs(job)[job.rank - 1], "the previous rank's data")


def split(job: Job, communicator: nccl.NcclCommunicator) -> None:
    half = communicator.commSplit(job.rank % 2, job.rank)
    data = cupy.asarray(inputs(job)[job.rank])
    half.allReduce(data.data.ptr, data.data.ptr, COUNT, FLOAT, SUM, NULL_STREAM)
    expect_equal(data, inputs(job)[job.rank % 2 :: 2].sum(0), "sum")
    half.destroy()


def main() -> int:
    watch_for_hang()
    job = Job(Path(sys.argv[1]))
    unique_id = job.gather("id", repr(nccl.get_unique_id()) if job.rank == 0 else "")[0]
    communicator = nccl.NcclCommunicator(job.size, ast.literal_eval(unique_id), job.rank)
    collectives = [all_reduce, broadcast_and_reduce, all_gather, reduce_scatter, send_and_receive]
    status = job.run([runs_on_tutti, *collectives, split, kinds_of_memory], job, communicator)
    communicator.destroy()
    return status


if __name__ == "__main__":
    sys.exit(main())
