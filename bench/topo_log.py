#!/usr/bin/env python3
"""Times `tutti topo log` on large logs beside `grep -c`, and checks what it finds."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

LEAST_MB_PER_SECOND = 200
MOST_MB = 200


def measure(*command: str | Path) -> tuple[float, float, str]:
    """Seconds, peak resident MB and output."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout is not None
        output = child.stdout.read()
        usage = os.wait4(child.pid, 0)[2]
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6, output


def communicators(start: Path, collectives: int) -> Iterator[bytes]:
    """Yields each communicator's lines in small pieces, then an empty piece. Peak memory is inherited by children."""
    call = b"node7:57:57 [0] NCCL INFO AllReduce: opCount 1f sendbuff 0x7f2000 recvbuff 0x7f3000 count 1048576 "
    call += b"datatype 7 op 0 root 0 comm 0x1 [nranks=4096] stream 0x55d0\nstep 120 loss 2.3026 lr 3.0e-04\n"
    for number in range(1, 1 << 20):
        with start.open("rb") as file:
            while piece := file.read(1 << 20) + file.readline():
                yield piece.replace(b"commId 0x1 ", b"commId %#x " % number)
        yield from [call * 1000] * collectives
        yield b""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tutti", type=Path, help="the program")
    parser.add_argument("--megabytes", type=int, default=1000, help="the least size of each log")
    arguments = parser.parse_args()
    met = True
    print(f"{'Log':<44}{'MB':>6}{'MB/s':>7}{'peak MB':>9}{'time / grep':>13}")
    with tempfile.TemporaryDirectory() as folder:
        start, log = Path(folder, "start.log"), Path(folder, "job.log")
        for nodes, calls in (512, False), (8, False), (512, True):
            subprocess.run([arguments.tutti, "topo", "explore", "hgx-h100", f"-n{nodes}", "-o", start], check=True)
            expected = measure(arguments.tutti, "topo", "log", start)[2].splitlines()[-2].split(": ", 1)[1]
            count = 0
            with log.open("wb") as file:
                for piece in communicators(start, arguments.megabytes * 26 // 5 if calls else 0):
                    file.write(piece)
                    count += not piece
                    if not piece and file.tell() >= arguments.megabytes * 1e6:
                        break
            size = log.stat().st_size / 1e6
            grep_seconds = measure("grep", "-c", "NCCL INFO", log)[0]
            seconds, peak, summary = measure(arguments.tutti, "topo", "log", log)
            names = rf"Communicators? 0(-{count - 1}|, 1)?|{count} communicators like number 0"
            if not re.search(rf"^({names}): {re.escape(expected)}$", summary, re.M):
                sys.exit(f"wrong result: {count} times '{expected}' were expected, but got:\n{summary}")
            name = f"{count} x {nodes * 8} ranks, {'then their calls' if calls else 'connections only'}"
            print(
                f"{name:<44}{size:>6.0f}{size / seconds:>7.0f}{peak:>9.0f}{seconds / grep_seconds:>13.1f}", flush=True
            )
            met = met and size / seconds >= LEAST_MB_PER_SECOND and peak < MOST_MB
    print(f"Target, {LEAST_MB_PER_SECOND} MB/s in under {MOST_MB} MB: {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
