"""What the tests of `tutti run` share. TUTTI_PROGRAM names the program under test."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

TUTTI = Path(os.environ["TUTTI_PROGRAM"]).resolve()
LIBRARIES = TUTTI.parent.parent / "lib" / "tutti"
TIMEOUT = 30


def python(code: str) -> list[str]:
    return [sys.executable, "-SI", "-u", "-c", textwrap.dedent(code)]


def environment(**changes: str) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("CUDA_", "LD_PRELOAD"))}
    return inherited | changes


def run(*words: str, tutti: Path = TUTTI, stdin: str = "", **variables: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [tutti, "run", *words],
        env=environment(**variables),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        check=False,
    )
