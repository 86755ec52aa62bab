"""One rank of the checks through NVIDIA's nccl4py, on PyTorch's tensors. run_clients.py starts it."""

import sys
from pathlib import Path

import nccl.core as nccl
import torch
from checks import Job, expect, expect_tutti, watch_for_hang

COUNT = 40_960


def inputs(job: Job) -> torch.Tensor:
    """A row for each rank, which has a block for each rank."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(13, (job.size, job.size, COUNT), generator=generator).float().cuda()


def blank(*shape: int) -> torch.Tensor:
    return torch.full(shape, -1.0, device="cuda")


def runs_on_tutti(job: Job, communicator: nccl.Communicator) -> None:
    expect_tutti()
    expect((communicator.rank, communicator.nranks, communicator.cuda_dev) == (job.rank, job.size, 0), "place")
    expect(communicator.team_lsa.n_ranks == job.size, "all ranks can reach each other's windows")


def collectives(job: Job, communicator: nccl.Communicator) -> None:
    rows = inputs(job)
    mine, whole, part = rows[job.rank], blank(job.size, COUNT), blank(COUNT)
    communicator.allreduce(mine, whole, nccl.SUM)
    expect(whole.equal(rows.sum(0)), "allreduce")
    communicator.reduce_scatter(mine, part, nccl.MAX)
    expect(part.equal(rows.amax(0)[job.rank]), "reduce_scatter")
    communicator.allgather(mine[0], whole)
    expect(whole.equal(rows[:, 0]), "allgather")
    communicator.alltoall(mine, whole)
    expect(whole.equal(rows[:, job.rank]), "alltoall")
    communicator.broadcast(mine, whole, 1)
    expect(whole.equal(rows[1]), "broadcast")
    communicator.scatter(mine, part, 1)
    expect(part.equal(rows[1, job.rank]), "scatter")
    communicator.allreduce(mine, whole, communicator.create_pre_mul_sum(0.5, nccl.FLOAT32))
    expect(whole.equal(rows.sum(0) / 2), "a scaled sum")
    communicator.allreduce(mine, whole, nccl.MIN, config=nccl.NCCLCollConfig(max_ctas=4))
    expect(whole.equal(rows.amin(0)), "a call with a configuration")


def ring(job: Job, communicator: nccl.Communicator) -> None:
    rows, received = inputs(job), blank(job.size, COUNT)
    with nccl.group():
        communicator.send(rows[job.rank], (job.rank + 1) % job.size)
        communicator.recv(received, (job.rank - 1) % job.size)
    expect(received.equal(rows[job.rank - 1]), "the data of the rank before")


def windows(job: Job, communicator: nccl.Communicator) -> None:
    rows = inputs(job)
    source, target = (nccl.torch.empty(job.size, COUNT, dtype=torch.float32) for _ in range(2))
    handles = [communicator.register_window(each, nccl.WindowFlag.COLL_SYMMETRIC) for each in (source, target)]
    source.copy_(rows[job.rank])
    communicator.put_signal(source, (job.rank + 1) % job.size, handles[1])
    communicator.wait_signal(nccl.WaitSignalDesc((job.rank - 1) % job.size))
    expect(target.equal(rows[job.rank - 1]), "a put")
    communicator.allreduce(source, target, nccl.SUM)
    expect(target.equal(rows.sum(0)), "allreduce")
    communicator.create_dev_comm(nccl.NCCLDevCommRequirements(lsa_barrier_count=4))
    communicator.close_all_resources()


def split(job: Job, communicator: nccl.Communicator) -> None:
    rows, total = inputs(job), blank(job.size, COUNT)
    half = communicator.split(job.rank % 2, job.rank)
    half.allreduce(rows[job.rank], total, nccl.SUM)
    expect(total.equal(rows[job.rank % 2 :: 2].sum(0)), "the sum of every second rank")
    half.destroy()


def main() -> int:
    watch_for_hang()
    job = Job(Path(sys.argv[1]))
    leaders = job.gather("id", nccl.get_unique_id().as_bytes.hex() if job.rank == 0 else "")[0]
    communicator = nccl.Communicator.init(job.size, job.rank, nccl.UniqueId.from_bytes(bytes.fromhex(leaders)))
    status = job.run((runs_on_tutti, collectives, ring, windows, split), job, communicator)
    communicator.finalize()
    communicator.destroy()
    return status


if __name__ == "__main__":
    sys.exit(main())
