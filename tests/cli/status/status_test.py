"""`tutti status`, as a user sees it."""

import itertools
import json
import os
import pty
import pwd
import select
import shutil
import signal
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

from scripted_ranks import ENVIRONMENT, SCRIPTED_RANK, TIMEOUT, TUTTI, Case, ScriptedRank, status

REDUCTION = "AllReduce(count 10, type float32, op sum)"


def ranks(job: dict) -> list[dict]:
    return job["communicators"][0]["ranks"]


def states(job: dict) -> list[str]:
    return [rank["state"] for rank in ranks(job)]


class Usage(unittest.TestCase):
    def test_help(self) -> None:
        result = status("--help")
        self.assertEqual(result.returncode, 0)
        for word in ("--pid", "--calls", "--all", "--watch", "--json", "--trace", "Examples:"):
            self.assertIn(word, result.stdout)

    def test_bad_usage(self) -> None:
        for words in (
            "--wrong",
            "stray",
            "--pid",
            "--pid 0",
            "--pid 12x",
            "--pid 99999999999",
            "--calls=-1",
            "--json=yes",
            "--watch 0",
            "--watch nan",
            "--trace --json",
            "--watch --trace file",
        ):
            with self.subTest(words):
                result = status(*words.split())
                self.assertEqual((result.returncode, result.stdout), (2, ""))
                self.assertIn(words.split()[0].split("=")[0], result.stderr)

    def test_no_job(self) -> None:
        result = status("--pid", os.getpid())
        self.assertEqual(result.returncode, 0)
        self.assertIn(f"Process {os.getpid()} is not part of a Tutti job", result.stdout)
        self.assertEqual(json.loads(status(f"--pid={os.getpid()}", "--json").stdout)["jobs"], [])

    def test_trace_cannot_be_written(self) -> None:
        result = status("--pid", os.getpid(), "--trace", "/dev/full")
        self.assertEqual(result.returncode, 1)
        self.assertIn("cannot write /dev/full", result.stderr)


class Listing(Case):
    def test_path_and_last_calls(self) -> None:
        workers = self.start_job(2, b"two words")
        self.finish(workers, "reduce 0 1", "reduce 0 2", "reduce 0 10")
        workers[0].tell("send 0 1")
        workers[1].tell("recv 0 0")
        self.finish(workers)

        job = self.job(workers[1], "--calls", 2)
        pids = [worker.pid for worker in workers]
        self.assertEqual(
            job["processes"], [{"pid": pid, "command": [SCRIPTED_RANK, "two words"]} for pid in sorted(pids)]
        )
        (communicator,) = job["communicators"]
        self.assertIn("shared memory", communicator["path"])
        self.assertTrue(communicator["why_path"])
        self.assertIsNone(communicator["failure"])
        transfers = ["Send(4 bytes to rank 1)", "Recv(4 bytes from rank 0)"]
        for rank, pid, transfer in zip(ranks(job), pids, transfers, strict=True):
            self.assertEqual((rank["pid"], rank["collectives"], rank["transfers"], rank["wait"]), (pid, 3, 1, None))
            calls = [(call["kind"], call["number"], call["description"]) for call in rank["calls"]]
            self.assertEqual(calls, [("collective", 3, REDUCTION), ("transfer", 1, transfer)])

        text = self.text(workers[0], "--all")
        for words in (communicator["path"], communicator["why_path"], REDUCTION, *transfers, "'two words'"):
            self.assertIn(words, text)

    def test_shared_processes_make_one_job(self) -> None:
        left, right, apart = self.start_job(2), self.start_job(2), self.start_job(1)
        self.assertEqual(len(self.job(left[0])["processes"]), 2)
        self.join([left[1], right[0]])
        job = self.job(left[0])
        self.assertEqual({process["pid"] for process in job["processes"]}, {worker.pid for worker in left + right})
        self.assertEqual(len(job["communicators"]), 3)
        everything = json.loads(status("--json").stdout)["jobs"]
        self.assertIn(self.job(apart[0])["processes"], [other["processes"] for other in everything])

    def test_many_communicators_are_summarised(self) -> None:
        workers = self.start_job(2)
        for _ in range(7):
            self.join(workers)
        summary = self.text(workers[0])
        self.assertEqual(summary.count("Communicator 0x"), 1)
        self.assertIn("7 more communicators", summary)
        self.assertEqual(self.text(workers[0], "--all").count("Communicator 0x"), 8)


class Trouble(Case):
    def test_ranks_on_another_host(self) -> None:
        workers = [self.own(ScriptedRank(NCCL_HOSTID=host)) for host in ("near", "near", "far", "far")]
        self.join(workers)
        self.finish(workers, "reduce 0 1")
        for worker in workers[:3]:
            worker.tell("reduce 0 10")
        job = self.job_once(workers[0], lambda job: states(job) == ["stuck", "stuck", "stuck", "remote"])
        self.assertEqual(
            [(rank["host"], rank["pid"]) for rank in ranks(job)[1:3]], [("near", workers[1].pid), ("far", None)]
        )
        self.assertEqual(ranks(job)[0]["wait"]["for"], [3])
        text = self.text(workers[0])
        self.assertIn("TCP between", text)
        self.assertIn("rank 3 (on far): remote, holding up the others", text)
        self.finish(workers[3:], "reduce 0 10")
        self.job_once(workers[0], lambda job: states(job)[2:] == ["remote", "remote"])

    def test_stuck_on_an_idle_rank_and_on_a_stopped_one(self) -> None:
        workers = self.start_job(4)
        self.finish(workers, "reduce 0 1")
        workers[3].send_signal(signal.SIGSTOP)
        os.waitpid(workers[3].pid, os.WUNTRACED)
        for worker in workers[:2]:
            worker.tell("reduce 0 10")
        job = self.job_once(workers[0], lambda job: states(job) == ["stuck", "stuck", "idle", "stopped"])
        self.assertEqual((job["state"], job["circles"]), ("stuck", []))
        for rank in ranks(job)[:2]:
            self.assertEqual(rank["wait"]["for"], [2, 3])
            self.assertIn(REDUCTION, rank["wait"]["in"])
            self.assertIsNone(rank["calls"][-1]["duration"])
        text = self.text(workers[0])
        self.assertRegex(text, r"ranks 0, 1 \(.*\): stuck on ranks 2, 3 for [\d.]+ s")
        self.assertRegex(text, r"collective 2, AllReduce.* unfinished")
        self.assertIn(f"rank 2 (pid {workers[2].pid}): idle, holding up the others", text)
        self.assertIn(f"rank 3 (pid {workers[3].pid}): stopped, holding up the others", text)

        workers[3].send_signal(signal.SIGCONT)
        self.finish(workers[2:], "reduce 0 10")
        self.job_once(workers[0], lambda job: job["state"] in ("running", "idle"))

    def test_cycle_across_two_communicators(self) -> None:
        workers = self.start_job(2)
        self.join(workers)
        workers[0].tell("reduce 0 10")
        workers[1].tell("reduce 1 10")
        (cycle,) = self.job_once(workers[0], lambda job: job["circles"])["circles"]
        self.assertEqual(sorted(member["rank"] for member in cycle), [0, 1])
        self.assertNotEqual(cycle[0]["communicator"], cycle[1]["communicator"])
        text = self.text(workers[0])
        self.assertEqual(text.count("Deadlock"), 1)
        for member in cycle:
            pid = workers[member["rank"]].pid
            self.assertIn(f"pid {pid}, rank {member['rank']} of {member['communicator']}, in collective 1", text)

    def test_death(self) -> None:
        workers = self.start_job(2)
        workers[1].kill()
        job = self.job_once(workers[0], lambda job: job["communicators"][0]["failure"] and states(job)[1] == "died")
        failure = job["communicators"][0]["failure"]
        self.assertEqual((job["state"], failure["result"]), ("failed", "ncclRemoteError"))
        self.assertIn("rank 1", failure["message"])
        self.assertIn({"pid": workers[1].pid, "command": []}, job["processes"])
        self.assertIn(f"Failure: {failure['message']}", self.text(workers[0]))


class Stragglers(Case):
    def straggler(self, workers: list[ScriptedRank], late_ranks: list[int], calls_a_round: int = 1) -> dict | None:
        for late in late_ranks:
            workers[late].tell("sleep 20")
            for worker in workers:
                worker.tell(*["reduce 0 10"] * calls_a_round)
        self.finish(workers)
        return self.job(workers[0])["communicators"][0]["straggler"]

    def test_rank_5_of_8_is_20_ms_late(self) -> None:
        workers = self.start_job(8)
        straggler = self.straggler(workers, [5] * 24)
        self.assertEqual((straggler["rank"], straggler["compared_calls"]), (5, 24))
        self.assertTrue(0.010 < straggler["delay"] < 0.060, straggler)
        delay = f"{straggler['delay'] * 1000:.1f} ms"
        self.assertIn(f"Straggler: rank 5 (pid {workers[5].pid}) was {delay} late", self.text(workers[0]))

    def test_late_only_for_the_first_call_of_each_step(self) -> None:
        self.assertEqual(self.straggler(self.start_job(2), [0] * 16, calls_a_round=3)["rank"], 0)

    def test_ranks_that_take_turns_are_not_named(self) -> None:
        self.assertIsNone(self.straggler(self.start_job(3), [0, 1, 2] * 6))

    def test_a_few_delays_are_not_enough(self) -> None:
        self.assertIsNone(self.straggler(self.start_job(2), [1] * 3))


class Output(Case):
    def watch(self, worker: ScriptedRank, *words: str, stdout: int = subprocess.PIPE) -> subprocess.Popen:
        command = [TUTTI, "status", "--pid", str(worker.pid), "--watch", "0.02", *words]
        return self.own(subprocess.Popen(command, env=ENVIRONMENT, stdout=stdout))

    def read_until(self, descriptor: int, mark: bytes, count: int) -> bytes:
        seen = b""
        while seen.count(mark) < count:
            self.assertTrue(select.select([descriptor], [], [], TIMEOUT)[0], seen)
            more = os.read(descriptor, 4096)
            self.assertTrue(more, seen)
            seen += more
        return seen

    def test_trace(self) -> None:
        workers = self.start_job(2)
        self.finish(workers, *["reduce 0 10"] * 20)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            self.assertEqual(status("--pid", workers[0].pid, "--trace", path).returncode, 0)
            self.assertEqual(path.stat().st_mode & 0o077, 0)
            events = json.loads(path.read_text())["traceEvents"]
        tracks = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
        self.assertEqual(list(tracks), [f"rank {rank} (pid {worker.pid})" for rank, worker in enumerate(workers)])
        for track in tracks.values():
            calls = [event for event in events if event["ph"] == "X" and event["tid"] == track]
            self.assertEqual([call["args"]["number"] for call in calls], list(range(1, 21)))
            self.assertEqual({(call["name"], call["args"]["call"]) for call in calls}, {("AllReduce", REDUCTION)})
            self.assertAlmostEqual(calls[0]["ts"] / 1e6, time.monotonic(), delta=TIMEOUT)
            for call, following in itertools.pairwise(calls):
                self.assertTrue(0 <= call["dur"] <= following["ts"] - call["ts"] + 0.01, (call, following))

    def test_command_lines_stay_text(self) -> None:
        word = '\x1b[31m"\\\n\x9b\u202eé😀'.encode() + b"\xff\xc0\xaf\xed\xa0\x80\xe2"
        (worker,) = self.start_job(1, word)
        self.assertEqual(self.job(worker)["processes"][0]["command"][1], word.decode(errors="replace"))
        shown = r'\x1b[31m"\\n\xc2\x9b\xe2\x80\xaeé😀\xff\xc0\xaf\xed\xa0\x80\xe2'
        self.assertIn(shown, self.text(worker, "--all"))

    def test_watch_follows_the_job(self) -> None:
        (worker,) = self.start_job(1)
        watcher = self.watch(worker, "--json")
        self.assertEqual(len(json.loads(watcher.stdout.readline())["jobs"]), 1)
        self.finish([worker], "destroy")
        deadline = time.monotonic() + TIMEOUT
        while json.loads(watcher.stdout.readline())["jobs"]:
            self.assertLess(time.monotonic(), deadline)

    def test_only_a_terminal_gets_colour_and_redrawing(self) -> None:
        (worker,) = self.start_job(1)
        self.assertNotIn(b"\x1b", self.read_until(self.watch(worker).stdout.fileno(), b"Job ", 2))
        screen, terminal = pty.openpty()
        self.addCleanup(os.close, screen)
        self.addCleanup(os.close, terminal)
        subprocess.run(["stty", "rows", "5"], stdin=terminal, check=True)
        self.watch(worker, stdout=terminal)
        frame = self.read_until(screen, b"\x1b[H", 2).split(b"\x1b[H")[1]
        self.assertIn(b"\x1b[1mJob ", frame)
        self.assertIn(b"more lines below", frame)
        self.assertLess(frame.count(b"\n"), 5)


class Churn(Case):
    def test_polled_through_creation_and_destruction(self) -> None:
        workers = self.start_job(3)
        pids = {worker.pid for worker in workers}
        command = [TUTTI, "status", "--pid", str(workers[0].pid), "--json", "--watch", "0.01"]
        with tempfile.TemporaryDirectory() as folder, Path(folder, "looks").open("w") as output:
            watcher = self.own(subprocess.Popen(command, env=ENVIRONMENT, stdout=output, stderr=output))
            looks, passing = [], set()
            deadline = time.monotonic() + TIMEOUT
            while len(looks) < 25 or len(passing) < 8:
                self.assertLess(time.monotonic(), deadline)
                self.assertIsNone(watcher.poll(), looks[-1:])
                for unique_id in [workers[0].ask("id") for _ in range(10)]:
                    for rank, worker in enumerate(workers):
                        worker.tell(f"join {unique_id} 3 {rank}", "reduce 1 10", "destroy")
                self.finish(workers)
                # The last line may be half written.
                looks = [json.loads(line) for line in Path(output.name).read_text().split("\n")[:-1]]
                passing = {one["id"] for look in looks for job in look["jobs"] for one in job["communicators"]}
        for look in looks:
            (job,) = look["jobs"]
            self.assertEqual({process["pid"] for process in job["processes"]}, pids)
            for communicator in job["communicators"]:
                self.assertIsNone(communicator["failure"])
                self.assertEqual(len(communicator["ranks"]), 3)
                calls = {call["description"] for rank in communicator["ranks"] for call in rank["calls"]}
                self.assertLessEqual(calls, {REDUCTION})
        for worker in workers:
            worker.stdin.close()
        self.assertEqual([worker.wait(TIMEOUT) for worker in workers], [0, 0, 0])


class Containers(Case):
    def test_ranks_that_are_all_pid_1_are_shown_by_their_pids_outside(self) -> None:
        wrapper = ("unshare", "--pid", "--fork", "--mount-proc", "--kill-child")
        if subprocess.run([*wrapper, "true"], capture_output=True, check=False).returncode != 0:
            self.skipTest("it may not make pid namespaces")
        workers = [self.own(ScriptedRank(wrapper=wrapper)) for _ in range(3)]
        self.join(workers)
        pids = [int(Path(f"/proc/{one.pid}/task/{one.pid}/children").read_text()) for one in workers]
        (job,) = json.loads(status("--pid", pids[0], "--json").stdout)["jobs"]
        self.assertEqual([rank["pid"] for rank in ranks(job)], pids)
        self.assertEqual([process["command"] for process in job["processes"]], [[SCRIPTED_RANK]] * 3)


class OtherUser(Case):
    @unittest.skipUnless(os.geteuid() == 0, "only root can run a program as another user")
    def test_sees_nothing(self) -> None:
        workers = self.start_job(2)
        nobody = pwd.getpwnam("nobody")
        with tempfile.TemporaryDirectory() as folder:
            os.chmod(folder, 0o755)
            program = shutil.copy(TUTTI, folder)
            result = status(program=program, user=nobody.pw_uid, group=nobody.pw_gid, extra_groups=[], cwd=folder)
        self.assertEqual((result.returncode, result.stdout), (0, "You have no Tutti jobs running on this machine.\n"))
        self.assertEqual(len(self.jobs(workers[0])), 1)


if __name__ == "__main__":
    unittest.main()
