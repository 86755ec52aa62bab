"""What a benchmark program reports."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median

KIB = 1 << 10
MIB = 1 << 20


@dataclass(frozen=True)
class Comparison:
    """Variants that took turns at one call, with each one's seconds for a call in each round."""

    collective: str
    size: int
    seconds: dict[str, list[float]]

    def time(self, variant: str) -> float:
        return median(self.seconds[variant])

    def ratio(self, over: str, under: str) -> float:
        """Round by round, so that a change in the machine's speed cancels out."""
        return median(top / bottom for top, bottom in zip(self.seconds[over], self.seconds[under], strict=True))


@dataclass
class Samples:
    comparisons: list[Comparison] = field(default_factory=list)
    figures: dict[str, list[float]] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, lines: Iterable[str]) -> "Samples":
        samples = cls()
        for record in map(json.loads, lines):
            if "seconds" in record:
                samples.comparisons.append(Comparison(**record))
            elif "figure" in record:
                samples.figures.setdefault(record["figure"], []).append(record["value"])
            else:
                samples.facts |= record
        return samples

    def figure(self, name: str) -> float:
        return median(self.figures[name])

    def of(self, collective: str) -> list[Comparison]:
        return [comparison for comparison in self.comparisons if comparison.collective == collective]
