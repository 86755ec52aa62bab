"""What the scripts that start clients share."""

import os
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence

SKIPPED = 77


def has_gpu() -> bool:
    try:
        return "GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return False


def launch(
    command: Sequence[str], variables: Mapping[str, str], seconds: float, on_line: Callable[[str], None]
) -> int | None:
    """Runs a `tutti run -n` command, which leaves nothing behind if killed. Returns None if it ran out of time."""
    with subprocess.Popen(
        command,
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as job:
        expired = threading.Event()
        timer = threading.Timer(seconds, lambda: (expired.set(), job.kill()))
        timer.daemon = True
        timer.start()
        for line in job.stdout:
            on_line(line.rstrip("\n"))
        status = job.wait()
        timer.cancel()
    return None if expired.is_set() else status


def say(line: str) -> None:
    """One write a line, so that threads do not mix theirs."""
    print(line + "\n", end="", flush=True)
