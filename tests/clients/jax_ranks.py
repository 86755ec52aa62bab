"""One rank of the JAX checks. run_clients.py starts it under `tutti run -n`."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from checks import Job, Skip, expect, expect_tutti, watch_for_hang
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

AXIS = "ranks"


def inputs(job: Job, dtype: type = np.float32) -> np.ndarray:
    """Indexed by rank, then by the peer that a block is for."""
    return np.random.default_rng(0).integers(13, size=(job.size, job.size, 10_001)).astype(dtype)


def on_every_rank(job: Job, function: Callable[[jax.Array], jax.Array], data: np.ndarray) -> np.ndarray:
    mesh, rows = Mesh(np.array(jax.devices()), (AXIS,)), PartitionSpec(AXIS)
    sharded = jax.make_array_from_process_local_data(NamedSharding(mesh, rows), data[job.rank : job.rank + 1])
    mapped = jax.shard_map(lambda row: function(row[0])[None], mesh=mesh, in_specs=rows, out_specs=rows)
    return np.asarray(jax.jit(mapped)(sharded).addressable_data(0))[0]


def runs_on_tutti(job: Job) -> None:
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        raise Skip("needs a GPU")
    expect(jax.default_backend() == "gpu", f"the back end is {jax.default_backend()}")
    expect(jax.device_count() == job.size, f"{jax.device_count()} devices")
    expect_tutti()


def all_reduce(job: Job) -> None:
    for dtype in (np.float32, np.int32, jax.numpy.bfloat16):
        data = inputs(job, dtype)
        result = on_every_rank(job, lambda mine: lax.psum(mine, AXIS), data)
        expect(np.array_equal(result, data.sum(0, dtype=dtype)), f"sum of {dtype.__name__}")
    data = inputs(job)
    expect(np.array_equal(on_every_rank(job, lambda mine: lax.pmax(mine, AXIS), data), data.max(0)), "maximum")


def all_gather(job: Job) -> None:
    # XLA sends int16 as float16, in which these are NaNs.
    data = inputs(job, np.int16) + np.int16(0x7C01)
    expect(np.array_equal(on_every_rank(job, lambda mine: lax.all_gather(mine, AXIS), data), data), "bits")


def reduce_scatter(job: Job) -> None:
    data = inputs(job)
    result = on_every_rank(job, lambda mine: lax.psum_scatter(mine, AXIS), data)
    expect(np.array_equal(result, data.sum(0)[job.rank]), "sum")


def all_to_all(job: Job) -> None:
    data = inputs(job)
    result = on_every_rank(job, lambda mine: lax.all_to_all(mine, AXIS, 0, 0), data)
    expect(np.array_equal(result, data[:, job.rank]), "blocks")


def permute(job: Job) -> None:
    data, ring = inputs(job), [(rank, (rank + 1) % job.size) for rank in range(job.size)]
    result = on_every_rank(job, lambda mine: lax.ppermute(mine, AXIS, ring), data)
    expect(np.array_equal(result, data[job.rank - 1]), "the previous rank's data")


def subgroups(job: Job) -> None:
    data, groups = inputs(job), [list(range(first, job.size, 2)) for first in range(2)]
    result = on_every_rank(job, lambda mine: lax.all_gather(mine, AXIS, axis_index_groups=groups), data)
    expect(np.array_equal(result, data[job.rank % 2 :: 2]), "the ranks of the same parity")


def main() -> int:
    watch_for_hang()
    job = Job(Path(sys.argv[1]))
    address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    jax.distributed.initialize(address, job.size, job.rank, local_device_ids=[0], coordinator_bind_address=address)
    return job.run([runs_on_tutti, all_reduce, all_gather, reduce_scatter, all_to_all, permute, subgroups], job)


if __name__ == "__main__":
    sys.exit(main())
