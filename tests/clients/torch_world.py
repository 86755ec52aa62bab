"""What every PyTorch check is given."""

from dataclasses import dataclass

import torch
from checks import Skip, expect


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    @property
    def next(self) -> int:
        return (self.rank + 1) % self.size

    @property
    def previous(self) -> int:
        return (self.rank - 1) % self.size

    def mine(self, count: int, salt: int = 0, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return values(self.rank, count, salt).to(dtype).to(self.device)

    def everyones(self, count: int, salt: int = 0) -> torch.Tensor:
        """A row for each rank, on the host."""
        return torch.stack([values(rank, count, salt) for rank in range(self.size)])

    def blank(self, *shape: int) -> torch.Tensor:
        return torch.full(shape, -1.0, device=self.device)

    def need_gpu(self) -> None:
        if self.device.type != "cuda":
            raise Skip("needs a GPU")


def values(rank: int, count: int, salt: int = 0) -> torch.Tensor:
    """Whole numbers below 13, so that sums over eight ranks are exact in every type."""
    generator = torch.Generator().manual_seed(1000 * salt + rank)
    return torch.randint(13, (count,), generator=generator).float()


def expect_equal(actual: torch.Tensor, expected: torch.Tensor, what: str) -> None:
    actual, expected = actual.cpu().flatten(), expected.to(actual.dtype).flatten()
    if actual.shape != expected.shape:
        expect(False, f"{what}: {len(actual)} elements, not {len(expected)}")
        return
    wrong = (actual != expected).nonzero().flatten()
    expect(len(wrong) == 0, f"{what}: {len(wrong)} of {len(actual)} wrong, from {wrong[:1].tolist()}")


def expect_close(actual: torch.Tensor, expected: torch.Tensor, what: str) -> None:
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    error = (actual - expected).abs().max().item()
    expect(torch.allclose(actual, expected, rtol=1e-3, atol=1e-4), f"{what}: off by {error:.2g}")
