"""Parallel training gives the losses and weights of one process that trains on the whole batch."""

import functools

import torch
import torch.distributed as dist
from checks import expect
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch_world import World, expect_close

WIDTH = 96
BATCH = 64
STEPS = 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # An odd width, so that shards are uneven.
        self.layers = nn.Sequential(nn.Linear(WIDTH, 201), nn.Tanh(), nn.Linear(201, WIDTH))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs + self.layers(inputs)


def new_model(world: World) -> nn.Sequential:
    torch.manual_seed(1)
    return nn.Sequential(*(Block() for _ in range(world.size))).to(world.device)


def new_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.1)


def batch(world: World, step: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step)).to(world.device)
    return inputs, inputs.roll(1, dims=1)


def train(world: World, model: nn.Module, share: slice) -> torch.Tensor:
    optimizer, losses = new_optimizer(model), []
    for step in range(STEPS):
        inputs, targets = batch(world, step)
        loss = mse_loss(model(inputs[share]), targets[share])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


@functools.cache
def reference(world: World) -> tuple[nn.Sequential, torch.Tensor]:
    model = new_model(world)
    losses = train(world, model, slice(None))
    moved = (weights(model) - weights(new_model(world))).abs().max()
    expect(moved > 1e-3, "training barely moves the weights, so comparing them would show nothing")
    return model, losses


def weights(model: nn.Module) -> torch.Tensor:
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
    return torch.cat([each.detach().flatten() for each in whole])


def train_on_shares(world: World, model: nn.Module) -> None:
    expected_model, expected_losses = reference(world)
    losses = train(world, model, slice(world.rank, None, world.size))
    dist.all_reduce(losses)
    expect_close(losses / world.size, expected_losses, "losses")
    expect_close(weights(model), weights(expected_model), "weights")


def ddp(world: World) -> None:
    train_on_shares(world, DistributedDataParallel(new_model(world), bucket_cap_mb=0.2))


def fsdp2(world: World) -> None:
    model, mesh = new_model(world), init_device_mesh(world.device.type, (world.size,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    train_on_shares(world, model)


def pipeline(world: World) -> None:
    expected_model, expected_losses = reference(world)
    block = new_model(world)[world.rank]
    stage = PipelineStage(block, world.rank, world.size, world.device)
    schedule, optimizer, losses = Schedule1F1B(stage, n_microbatches=8, loss_fn=mse_loss), new_optimizer(block), []
    for step in range(STEPS):
        inputs, targets = batch(world, step)
        if stage.is_last:
            parts: list[torch.Tensor] = []
            schedule.step(target=targets, losses=parts)
            losses.append(torch.stack(parts).mean())
        else:
            schedule.step(*([inputs] if stage.is_first else []))
        optimizer.step()
        optimizer.zero_grad()
    if stage.is_last:
        expect_close(torch.stack(losses), expected_losses, "losses")
    expect_close(weights(block), weights(expected_model[world.rank]), "weights")


TRAINING_CHECKS = [ddp, fsdp2, pipeline]
