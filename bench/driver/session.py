"""Starting benchmark programs, with the user's options applied and their progress shown."""

import json
import os
import platform
import re
import shlex
import subprocess
import sys
import time
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .samples import MIB, Samples

SKIPPED_EXIT = 77


class Unavailable(Exception):
    """A part cannot run on this machine."""


class Failure(Exception):
    """A program failed, or gave a wrong result."""


@dataclass(frozen=True)
class Work:
    """The flags that every benchmark program takes."""

    ranks: int
    sizes: Sequence[int]
    seconds: int
    collectives: Sequence[str] = ("all_reduce",)
    passes: int = 15


@dataclass
class Session:
    build: Path
    quick: bool = False
    redraw: bool = False
    against: Path | None = None
    only_ranks: list[int] | None = None
    only_collectives: list[str] | None = None
    least_bytes: int | None = None
    most_bytes: int | None = None
    part: str = ""
    started: float = field(default_factory=time.monotonic)

    def narrowed(self) -> bool:
        return any((self.only_ranks, self.only_collectives, self.least_bytes, self.most_bytes))

    def ranks(self, *usual: int) -> Sequence[int]:
        return self.only_ranks or usual

    def collectives(self, usual: Sequence[str]) -> Sequence[str]:
        return self.only_collectives or usual

    def sizes(self, least: int, most: int, factor: int = 2) -> list[int]:
        size = self.least_bytes or min(least, self.most_bytes or least)
        most = self.most_bytes or max(size, min(most, 4 * MIB) if self.quick else most)
        sizes = []
        while size <= most:
            sizes.append(size)
            size *= max(factor, 16) if self.quick else factor
        return sizes

    def program(self, name: str) -> Path:
        return self.build / "bench" / name

    def measure(
        self,
        label: str,
        name: str,
        work: Work,
        flags: Sequence[str] = (),
        launcher: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
    ) -> Samples:
        if not self.redraw and not self.program(name).exists():
            raise Unavailable(f"{self.program(name)} was not built")
        arguments = [*flags, "--ranks", str(work.ranks), "--collectives", ",".join(work.collectives)]
        arguments += ["--sizes", ",".join(map(str, work.sizes)), "--seconds", str(work.seconds)]
        arguments += ["--passes", str(1 if self.quick else work.passes)]
        return self.record(label, [*launcher, str(self.program(name))], arguments, variables)

    def record(
        self, label: str, command: Sequence[str], arguments: Sequence[str], variables: Mapping[str, str] | None = None
    ) -> Samples:
        """Runs a program, and keeps what it reports for --redraw."""
        digest = zlib.crc32(repr((label, Path(command[-1]).name, arguments)).encode())
        kept = self.build / "bench" / "samples" / f"{self.part}-{digest:08x}.jsonl"
        if self.redraw and not kept.exists():
            raise Unavailable("it has not been measured with these options")
        if not self.redraw:
            lines = self._run(label, [*command, *arguments], variables or {})
            kept.parent.mkdir(exist_ok=True)
            kept.write_text("".join(lines) + json.dumps({"host": describe_host()}) + "\n")
        return Samples.parse(kept.read_text().splitlines())

    def _run(self, label: str, command: list[str], variables: Mapping[str, str]) -> list[str]:
        elapsed = int(time.monotonic() - self.started)
        heading = f"[{elapsed // 60}:{elapsed % 60:02}] {self.part}: {label}"
        live = sys.stderr.isatty()
        print(heading, end="" if live else "\n", file=sys.stderr, flush=True)
        lines = []
        with subprocess.Popen(
            command, env={**os.environ, **variables}, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
        ) as child:
            assert child.stdout is not None
            for line in child.stdout:
                if not line.startswith('{"'):
                    sys.stderr.write(line)
                elif not line.startswith('{"progress"'):
                    lines.append(line)
                elif live:
                    print(f"\r{heading}: {json.loads(line)['progress']}\033[K", end="", file=sys.stderr, flush=True)
        if live:
            print(f"\r{heading}\033[K", file=sys.stderr)
        if child.returncode == SKIPPED_EXIT:
            raise Unavailable("there is no GPU")
        if child.returncode != 0:
            raise Failure(f"exit status {child.returncode} from {shlex.join(command)}")
        return lines


def cores() -> int:
    return len(os.sched_getaffinity(0))


def describe_host() -> str:
    processors = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.+)", processors, re.MULTILINE)
    virtual = " in a virtual machine" if re.search(r"\bhypervisor\b", processors) else ""
    # A hypervisor may give processors of several generations one name.
    family = re.search(r"^cpu family\s*: (\d+)", processors, re.MULTILINE) if virtual else None
    generation = f" (family {family[1]})" if family else ""
    return f"{cores()} {model[1] if model else platform.machine()} cores{generation}{virtual}"
