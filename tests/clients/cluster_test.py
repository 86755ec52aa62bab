#!/usr/bin/env python3
"""One GPU stands in for a cluster, as PyTorch sees it. usage: cluster_test.py TUTTI [unittest's arguments]"""

import ctypes
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from launches import SKIPPED, has_gpu

HERE = Path(__file__).resolve().parent
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
ALLOCATORS = ("backend:native", "expandable_segments:True")
GIB = 1 << 30


class Job:
    def __init__(
        self, options: str, name: str, torchrun: int = 0, script: str = "torch_scenarios.py", **variables: str
    ):
        launcher = (
            (*TORCHRUN, "--local-addr=127.0.0.1", f"--nproc-per-node={torchrun}") if torchrun else (sys.executable,)
        )
        command = [os.environ["TUTTI_PROGRAM"], "run", *options.split(), "--", *launcher, HERE / script, name]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, env=os.environ | variables, stdout=pipe, stderr=pipe, text=True)

    def finish(self) -> "Job":
        output, self.errors = self.process.communicate()
        self.ended, self.status = time.time(), self.process.returncode
        reports = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        self.reports = sorted(reports, key=lambda report: report["rank"])
        return self

    def succeed(self) -> list[dict[str, Any]]:
        assert self.finish().status == 0, self.errors
        return self.reports


def on_four_gpus(*command: str) -> list[str]:
    run = (os.environ["TUTTI_PROGRAM"], "run", "--gpus", "4", "--")
    return subprocess.check_output([*run, *command], text=True).splitlines()


class Memory(unittest.TestCase):
    """It needs the card to itself."""

    def test_what_was_freed_can_be_allocated(self) -> None:
        for allocator in ALLOCATORS:
            with self.subTest(allocator):
                job = Job("-n 4 --gpus 4", "free_and_allocate_more", PYTORCH_CUDA_ALLOC_CONF=allocator)
                self.assertEqual(len(job.succeed()), 4)


class Streams(unittest.TestCase):
    def test_a_deferred_free_waits_for_no_stream_and_spoils_no_capture(self) -> None:
        reports = Job("-n 2 --gpus 2", "free_while_a_peer_is_busy").succeed()
        self.assertEqual([report["done"] for report in reports], [True] * 2)

    def test_groups_may_be_called_in_opposite_orders(self) -> None:
        reports = Job("-n 2 --gpus 2", "call_groups_in_opposite_orders").succeed()
        self.assertEqual([report["done"] for report in reports], [True] * 2)


class Devices(unittest.TestCase):
    def test_a_forgotten_set_device_is_an_error(self) -> None:
        refused = Job("-n 2 --gpus 2", "forget_set_device")
        allowed = Job("-n 2 --gpus 2", "forget_set_device", NCCL_MULTI_RANK_GPU_ENABLE="1")
        real = Job("-n 2", "forget_set_device")
        self.assertIn("Duplicate GPU detected: rank 0 and rank 1", refused.finish().errors)
        self.assertEqual((refused.status, len(allowed.succeed()), len(real.succeed())), (1, 2, 2))

    def test_each_has_one_identity_of_its_own(self) -> None:
        jobs = {
            (0, 1, 0, 1): Job("-n 4 --gpus 2 --hosts 2", "describe_device"),
            (0, 1, 2, 3): Job("--gpus 4 --hosts 2", "describe_device", torchrun=4),
        }
        for indices, job in jobs.items():
            reports = job.succeed()
            self.assertEqual([report["host"] for report in reports], ["host0", "host0", "host1", "host1"])
            for index, report in zip(indices, reports, strict=True):
                self.assertEqual(
                    [report[source] for source in ("driver", "nvml", "smi", "status")], [report["cuda"]] * 4
                )
                self.assertEqual((report["cuda"][0], report["name"]), (index, True))
            self.assertEqual([len({report["cuda"][field] for report in reports}) for field in (1, 2)], [4, 4])

    def test_libraries_with_their_own_runtime_work(self) -> None:
        (report,) = Job("--gpus 4 --gpu-memory 4G", "use_libraries_that_have_their_own_runtime").succeed()
        self.assertEqual((report["largest"], report["device"]), ([64, 65, 4096, 64, 2], 3))

    def test_a_program_that_is_linked_to_nvml_sees_what_nvidia_smi_does(self) -> None:
        ctypes.CDLL("libnvidia-ml.so.1")
        nvml = next(word for word in Path("/proc/self/maps").read_text().split() if "/libnvidia-ml.so" in word)
        with tempfile.TemporaryDirectory() as folder:
            source, program = HERE.parent / "cli/run/nvml_program.cpp", f"{folder}/program"
            subprocess.run(["c++", "-DGET_CARD=nvmlDeviceGetArchitecture", source, nvml, "-o", program], check=True)
            linked = on_four_gpus(program)
        listed = on_four_gpus("nvidia-smi", "--query-gpu=index,uuid,pci.bus_id", "--format=csv,noheader")
        self.assertEqual(len(linked), 4)
        self.assertEqual([line.split()[:3] for line in linked], [line.split(", ") for line in listed])

    def test_nvidia_smi_shows_the_topology(self) -> None:
        command = ("nvidia-smi", "topo", "-m")
        if subprocess.run(command, capture_output=True, check=False).returncode != 0:
            self.skipTest("it fails on this machine's real GPUs too")
        rows = [line.split()[1:5] for line in on_four_gpus(*command) if line.startswith("GPU")]
        self.assertEqual([row.index("X") for row in rows], [0, 1, 2, 3])
        self.assertRegex(rows[0][1], r"^(PIX|PXB|PHB|NODE|SYS|NV\d+)$")

    def test_every_way_to_allocate_is_charged_once(self) -> None:
        (report,) = Job("--gpus 2 --gpu-memory 1G", "allocate_in_every_way").succeed()
        out_of_memory = 2
        self.assertEqual(report["outcomes"], {way: [0, 640, out_of_memory, 0] for way in report["outcomes"]})

    def test_the_rank_that_overspends_gets_the_error(self) -> None:
        allocators = (*ALLOCATORS, "backend:cudaMallocAsync")
        jobs = [Job("-n 2 --gpus 2 --gpu-memory 4G", "overspend", PYTORCH_CUDA_ALLOC_CONF=each) for each in allocators]
        for reports in [job.succeed() for job in jobs]:
            self.assertEqual([report["allocations"] for report in reports], [2, 1])
            for report in reports:
                self.assertEqual(report["totals"], [4 * GIB] * 2)
                self.assertEqual(report["free"] + report["used"], 4 * GIB)
                self.assertGreaterEqual(report["used"], 3 * GIB)


class Endings(unittest.TestCase):
    """Without Tutti's help each takes at least 30 s."""

    def check_end(self, job: Job, start: float, cause: str) -> None:
        print(f"{self.id()}: {job.ended - start:.1f} s")
        self.assertNotEqual(job.status, 0)
        self.assertLess(job.ended - start, 15)
        self.assertRegex(job.errors.splitlines()[-1], "^tutti run: the first failure was: .*" + cause, job.errors)

    def test_after_a_failure(self) -> None:
        for options, torchrun in (("-n 2 --gpus 2", 0), ("--gpus 2", 2)):
            job = Job(options, "mismatch_sizes", torchrun).finish()
            self.check_end(job, job.reports[0]["start"], "count")

    def test_after_ctrl_c_on_a_stalled_job(self) -> None:
        for options, torchrun in (("-n 2 --gpus 2", 0), ("--gpus 2", 2)):
            job = Job(options, "stall", torchrun)
            job.process.stdout.readline()
            time.sleep(2)
            start = time.time()
            job.process.send_signal(signal.SIGINT)
            self.check_end(job.finish(), start, "interrupted")


class Races(unittest.TestCase):
    def test_planted_races_are_exposed(self) -> None:
        kinds = ("producer", "one_of_two_producers", "result", "input_overwritten", "input_freed_and_reused")
        with ThreadPoolExecutor(len(kinds)) as pool:
            jobs = pool.map(
                lambda kind: Job("--gpus 2 --check-streams", kind, script="torch_races.py").succeed(), kinds
            )
        for kind, (report,) in zip(kinds, jobs, strict=True):
            exposed = report["racy"].count("NaN" if kind == "result" else "reported")
            print(f"{kind}: {exposed} of 10")
            with self.subTest(kind):
                self.assertGreaterEqual(exposed, 9, report["racy"])
                self.assertEqual(report["correct"], "clean")


class Training(unittest.TestCase):
    def test_checking_changes_no_bit(self) -> None:
        plain = Job("-n 4 --gpus 4", "train").succeed()
        checked = Job("-n 4 --gpus 4 --check-streams", "train").succeed()
        print(f"{plain[0]['seconds']:.1f} s, and {checked[0]['seconds']:.1f} s with --check-streams")
        self.assertEqual([report["bits"] for report in checked], [report["bits"] for report in plain])


if __name__ == "__main__":
    if not has_gpu() or not all(map(importlib.util.find_spec, ("torch", "pynvml"))):
        print("skipped: needs a GPU, PyTorch and nvidia-ml-py")
        sys.exit(SKIPPED)
    os.environ |= {"TUTTI_PROGRAM": sys.argv.pop(1), "PYTHONDONTWRITEBYTECODE": "1", "OMP_NUM_THREADS": "1"}
    unittest.main()
