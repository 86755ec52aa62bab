"""Real jobs for `tutti status` to look at.

TUTTI_PROGRAM names the program under test, TUTTI_SCRIPTED_RANK a job's process.
"""

import json
import os
import subprocess
import time
import unittest
from collections.abc import Callable, Sequence

TUTTI = os.environ["TUTTI_PROGRAM"]
SCRIPTED_RANK = os.environ["TUTTI_SCRIPTED_RANK"]
TIMEOUT = 30
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith(("NCCL_", "TUTTI_", "NO_COLOR"))
} | {"TUTTI_DEVICE": "host", "TERM": "xterm"}


def status(*words: object, program: str = TUTTI, **options: object) -> subprocess.CompletedProcess[str]:
    command = [program, "status", *map(str, words)]
    return subprocess.run(
        command, env=ENVIRONMENT, capture_output=True, encoding="utf-8", timeout=TIMEOUT, check=False, **options
    )


class ScriptedRank(subprocess.Popen):
    def __init__(self, *arguments: bytes, wrapper: Sequence[str] = (), **settings: str) -> None:
        command = [*wrapper, SCRIPTED_RANK, *arguments]
        super().__init__(command, env=ENVIRONMENT | settings, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def tell(self, *lines: str) -> None:
        self.stdin.write("".join(line + "\n" for line in lines))
        self.stdin.flush()

    def ask(self, line: str) -> str:
        self.tell(line)
        return self.stdout.readline().strip()


class Case(unittest.TestCase):
    def own(self, process: subprocess.Popen) -> subprocess.Popen:
        self.addCleanup(process.__exit__, None, None, None)
        self.addCleanup(process.kill)
        return process

    def start_job(self, ranks: int, *arguments: bytes) -> list[ScriptedRank]:
        workers = [self.own(ScriptedRank(*arguments)) for _ in range(ranks)]
        self.join(workers)
        return workers

    def join(self, workers: Sequence[ScriptedRank]) -> None:
        unique_id = workers[0].ask("id")
        for rank, worker in enumerate(workers):
            worker.tell(f"join {unique_id} {len(workers)} {rank}")
        self.finish(workers)

    def finish(self, workers: Sequence[ScriptedRank], *lines: str) -> None:
        """Has each do these things, and waits until it has done all that it was told."""
        for worker in workers:
            worker.tell(*lines)
        for worker in workers:
            self.assertEqual(worker.ask("report"), "0 failed")

    def text(self, worker: ScriptedRank, *words: object) -> str:
        result = status("--pid", worker.pid, *words)
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        return result.stdout

    def jobs(self, worker: ScriptedRank, *words: object) -> list[dict]:
        return json.loads(self.text(worker, "--json", *words))["jobs"]

    def job(self, worker: ScriptedRank, *words: object) -> dict:
        (job,) = self.jobs(worker, *words)
        return job

    def job_once(self, worker: ScriptedRank, condition: Callable[[dict], object]) -> dict:
        deadline = time.monotonic() + TIMEOUT
        while not condition(job := self.job(worker)):
            self.assertLess(time.monotonic(), deadline, job)
            time.sleep(0.1)
        return job
