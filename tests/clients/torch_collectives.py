"""Every call of torch.distributed."""

import time

import torch
import torch.distributed as dist
from checks import expect
from torch.distributed import ReduceOp
from torch_world import World, expect_equal, values

COUNTS = (1, 1001, 1_000_003)


def all_reduce(world: World) -> None:
    for count in (0, *COUNTS):
        data = world.mine(count)
        dist.all_reduce(data)
        expect_equal(data, world.everyones(count).sum(0), f"{count} elements")
    unaligned = world.mine(1001, dtype=torch.bfloat16)[1:]
    dist.all_reduce(unaligned)
    expect_equal(unaligned, world.everyones(1001).sum(0)[1:], "unaligned")


def all_reduce_types(world: World) -> None:
    floats = (torch.float16, torch.bfloat16, torch.float64, torch.complex64)
    for dtype in (torch.int8, torch.uint8, torch.int32, torch.int64, *floats):
        data = world.mine(257, dtype=dtype)
        dist.all_reduce(data)
        expect_equal(data, world.everyones(257).sum(0), str(dtype))


def all_reduce_operators(world: World) -> None:
    inputs = world.everyones(257) % 3 + 1
    results = {"MIN": inputs.amin(0), "MAX": inputs.amax(0), "PRODUCT": inputs.prod(0), "AVG": inputs.mean(0)}
    for name, expected in results.items():
        data = inputs[world.rank].to(world.device, copy=True)
        dist.all_reduce(data, getattr(ReduceOp, name))
        expect_equal(data, expected, name)


def premultiplied_sum(world: World) -> None:
    world.need_gpu()
    for factor in (0.5, torch.tensor([0.5], device=world.device)):
        data = world.mine(257)
        dist.all_reduce(data, dist._make_nccl_premul_sum(factor))
        expect_equal(data, world.everyones(257).sum(0) / 2, type(factor).__name__)


def broadcast_and_reduce(world: World) -> None:
    for root, count in zip((0, 1, world.size - 1), COUNTS, strict=True):
        data = world.mine(count)
        dist.broadcast(data, root)
        expect_equal(data, values(root, count), f"broadcast of {count}")
        data = world.mine(count)
        dist.reduce(data, root)
        if world.rank == root:
            expect_equal(data, world.everyones(count).sum(0), f"reduce of {count}")


def all_gather(world: World) -> None:
    for count in COUNTS:
        whole = world.blank(world.size * count)
        dist.all_gather_into_tensor(whole, world.mine(count))
        expect_equal(whole, world.everyones(count), f"tensor of {count}")
    parts = [world.blank(33) for _ in range(world.size)]
    dist.all_gather(parts, world.mine(33))
    expect_equal(torch.cat(parts), world.everyones(33), "list")


def reduce_scatter(world: World) -> None:
    for count in (1, 1001, 100_003):
        expected = world.everyones(world.size * count).sum(0).chunk(world.size)[world.rank]
        part = world.blank(count)
        dist.reduce_scatter_tensor(part, world.mine(world.size * count))
        expect_equal(part, expected, f"tensor of {count}")
        part = world.blank(count)
        dist.reduce_scatter(part, list(world.mine(world.size * count).chunk(world.size)))
        expect_equal(part, expected, f"list of {count}")


def uneven_lists(world: World) -> None:
    world.need_gpu()
    parts = [world.blank(rank + 1) for rank in range(world.size)]
    dist.all_gather(parts, world.mine(world.rank + 1))
    expect_equal(torch.cat(parts), torch.cat([values(rank, rank + 1) for rank in range(world.size)]), "all_gather")
    part = world.blank(world.rank + 1)
    dist.reduce_scatter(part, [world.mine(rank + 1, salt=rank) for rank in range(world.size)])
    expect_equal(part, world.everyones(world.rank + 1, salt=world.rank).sum(0), "reduce_scatter")


def gather_and_scatter(world: World) -> None:
    root = world.size - 1
    parts = [world.blank(1001) for _ in range(world.size)] if world.rank == root else None
    dist.gather(world.mine(1001), parts, root)
    if parts:
        expect_equal(torch.cat(parts), world.everyones(1001), "gather")
    part = world.blank(1001)
    dist.scatter(part, list(world.everyones(1001, salt=1).to(world.device)) if parts else None, root)
    expect_equal(part, values(world.rank, 1001, salt=1), "scatter")


def all_to_all(world: World) -> None:
    ranks = range(world.size)
    expected = world.everyones(world.size * 1001).chunk(world.size, dim=1)[world.rank]
    received = world.blank(world.size * 1001)
    dist.all_to_all_single(received, world.mine(world.size * 1001))
    expect_equal(received, expected, "even")

    def message(source: int, destination: int) -> torch.Tensor:
        return values(source, (source + 2 * destination) % 3 * 500, salt=destination)  # Some are empty.

    outgoing, incoming = [message(world.rank, peer) for peer in ranks], [message(peer, world.rank) for peer in ranks]
    received = world.blank(sum(map(len, incoming)))
    sent = torch.cat(outgoing).to(world.device)
    dist.all_to_all_single(received, sent, [len(part) for part in incoming], [len(part) for part in outgoing])
    expect_equal(received, torch.cat(incoming), "uneven")


def all_to_all_lists(world: World) -> None:
    world.need_gpu()
    parts = [world.blank(1001) for _ in range(world.size)]
    dist.all_to_all(parts, list(world.mine(world.size * 1001).chunk(world.size)))
    expect_equal(torch.cat(parts), world.everyones(world.size * 1001).chunk(world.size, dim=1)[world.rank], "blocks")


def objects(world: World) -> None:
    everyone = [{"rank": rank, "text": "x" * rank} for rank in range(world.size)]
    gathered = [None] * world.size
    dist.all_gather_object(gathered, everyone[world.rank])
    expect(gathered == everyone, "all_gather_object")
    gathered = [None] * world.size if world.rank == 0 else None
    dist.gather_object(everyone[world.rank], gathered)
    expect(world.rank != 0 or gathered == everyone, "gather_object")
    box = [everyone[world.rank]]
    dist.broadcast_object_list(box, src=1)
    expect(box == [everyone[1]], "broadcast_object_list")
    dist.scatter_object_list(box, everyone if world.rank == 0 else None)
    expect(box == [everyone[world.rank]], "scatter_object_list")


def barrier(world: World) -> None:
    if world.rank == 1:
        time.sleep(0.1)
    arrived = time.monotonic()
    dist.barrier()
    times = [None] * world.size
    dist.all_gather_object(times, (arrived, time.monotonic()))
    expect(max(arrival for arrival, _ in times) <= min(leaving for _, leaving in times), "a rank left early")


def many_in_flight(world: World) -> None:
    tensors = [world.mine(5000, salt) for salt in range(40)]
    for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors[:30]]:
        work.wait()
    with dist._coalescing_manager():
        for tensor in tensors[30:]:
            dist.all_reduce(tensor)
    expect_equal(torch.cat(tensors), torch.cat([world.everyones(5000, salt).sum(0) for salt in range(40)]), "sums")


def does_not_wait_for_a_late_peer(world: World) -> None:
    world.need_gpu()
    data = world.mine(1001)
    dist.all_reduce(data)
    torch.cuda.synchronize()
    if world.rank == 0:
        time.sleep(0.6)
    start = time.monotonic()
    dist.all_reduce(data)
    expect(world.rank == 0 or time.monotonic() - start < 0.4, "the call blocked")
    expect_equal(data, world.everyones(1001).sum(0) * world.size, "sum")


def memory_freed_and_allocated_again(world: World) -> None:
    world.need_gpu()
    for salt in range(3):
        data = world.mine(1024, salt).repeat(6 << 10)  # Large enough for a segment of its own.
        dist.all_reduce(data)
        expect_equal(data[-1024:], world.everyones(1024, salt).sum(0), f"round {salt}")
        del data
        torch.cuda.empty_cache()


def send_and_receive(world: World) -> None:
    for count in COUNTS:
        sent, received = world.mine(count), world.blank(count)
        steps = [(dist.send, sent, world.next), (dist.recv, received, world.previous)]
        for call, tensor, peer in steps if world.rank % 2 == 0 else reversed(steps):
            call(tensor, peer)
        expect_equal(received, values(world.previous, count), f"{count} elements")
    tensors = [world.mine(1001, salt) for salt in range(3)]
    call = dist.isend if world.rank % 2 == 0 else dist.irecv
    for work in [call(tensor, world.rank ^ 1) for tensor in tensors]:
        work.wait()
    expect_equal(torch.cat(tensors), torch.cat([values(world.rank & ~1, 1001, salt) for salt in range(3)]), "in order")


def exchange_with_neighbours(world: World, sent: torch.Tensor, received: torch.Tensor) -> None:
    operations = [dist.P2POp(dist.irecv, received, world.previous), dist.P2POp(dist.isend, sent, world.next)]
    for work in dist.batch_isend_irecv(operations):
        work.wait()


def batched_send_and_receive(world: World) -> None:
    for count in COUNTS:
        received = world.blank(count)
        exchange_with_neighbours(world, world.mine(count), received)
        expect_equal(received, values(world.previous, count), f"{count} elements")


def subgroups(world: World) -> None:
    by_parity = [list(range(first, world.size, 2)) for first in range(2)]
    pairs = [[first, first + 1] for first in range(0, world.size, 2)]
    for partition in (by_parity, pairs):
        group, _ = dist.new_subgroups_by_enumeration(partition)
        members = dist.get_process_group_ranks(group)
        data = world.mine(1001)
        dist.all_reduce(data, group=group)
        expect_equal(data, world.everyones(1001)[members].sum(0), f"ranks {members}")
        dist.destroy_process_group(group)


def graph_capture(world: World) -> None:
    world.need_gpu()
    source, total, received = world.mine(1001), world.blank(1001), world.blank(1001)
    gathered = world.blank(world.size * 1001)

    def step() -> None:
        torch.mul(source, 2, out=total)
        dist.all_reduce(total)
        dist.all_gather_into_tensor(gathered, source)
        exchange_with_neighbours(world, source, received)

    step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    # The watchdog thread may still be asking about the first step's events.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    for salt in range(1, 5):
        source.copy_(world.mine(1001, salt))
        eager = world.mine(77, salt)
        graph.replay()
        dist.all_reduce(eager)
        expect_equal(total, 2 * world.everyones(1001, salt).sum(0), f"all-reduce of replay {salt}")
        expect_equal(gathered, world.everyones(1001, salt), f"all-gather of replay {salt}")
        expect_equal(received, values(world.previous, 1001, salt), f"receive of replay {salt}")
        expect_equal(eager, world.everyones(77, salt).sum(0), f"eager call after replay {salt}")
    graph.reset()


EAGER_CHECKS = [
    all_reduce,
    all_reduce_types,
    all_reduce_operators,
    premultiplied_sum,
    broadcast_and_reduce,
    all_gather,
    reduce_scatter,
    uneven_lists,
    gather_and_scatter,
    all_to_all,
    all_to_all_lists,
    objects,
    barrier,
    many_in_flight,
    does_not_wait_for_a_late_peer,
    memory_freed_and_allocated_again,
    send_and_receive,
    batched_send_and_receive,
    subgroups,
]
