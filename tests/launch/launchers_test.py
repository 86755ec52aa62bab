"""Tests of tuttiCommInitFromEnv under launchers. Usage: launchers_test.py TUTTI WORLD_PROGRAM [CLASS...]"""

import os
import re
import shutil
import subprocess
import sys
import unittest

TUTTI, WORLD = sys.argv[1:3]
SKIPPED_EXIT = 77
FOREIGN = ("RANK", "WORLD_", "LOCAL_", "MASTER_", "PMI", "SLURM_", "OMPI_COMM_", "NCCL_", "TORCHELASTIC_")
BASE = {name: value for name, value in os.environ.items() if not name.startswith(FOREIGN)} | {
    "TUTTI_DEVICE": "host",
    "NCCL_DEBUG": "INFO",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
JOB = str(os.getpid())


def start(*command, **variables):
    environment = BASE | {name: str(value) for name, value in variables.items()}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def addresses(output):
    return re.findall(r"bootstrap address (\S+):(\d+)", output)


def slurm(rank, ranks, per_node, nodes, step=0):
    return {
        "SLURM_PROCID": rank,
        "SLURM_STEP_NUM_TASKS": ranks,
        "SLURM_LOCALID": rank if per_node == ranks else 0,
        "SLURM_STEP_TASKS_PER_NODE": per_node,
        "SLURM_STEP_NODELIST": nodes,
        "SLURM_JOB_ID": JOB,
        "SLURM_STEP_ID": step,
    }


class Case(unittest.TestCase):
    def output(self, *processes, succeeds=True):
        text = ""
        for process in processes:
            self.addCleanup(process.terminate)
        for process in processes:
            text += process.communicate(timeout=200)[0]
            self.assertEqual(process.returncode == 0, succeeds, text)
        return text

    def world(self, ranks, *processes, local=lambda rank: rank):
        text = self.output(*processes)
        total = ranks * (ranks + 1) // 2
        sums = f"sums {total} {2 * total} {3 * total}"
        expected = [f"rank {rank} of {ranks}, local {local(rank)}, {sums}" for rank in range(ranks)]
        self.assertEqual(sorted(re.findall("result: (.*)", text)), expected, text)
        return text


class Variables(Case):
    def test_no_launcher_is_a_world_of_one(self):
        self.world(1, start(WORLD))
        self.world(1, start(WORLD, SLURM_PROCID=0, SLURM_NTASKS=4))  # A batch script, outside srun.

    def test_tutti_run(self):
        text = self.world(4, start(TUTTI, "run", "-n", "4", "--", WORLD))
        self.assertEqual(len(set(addresses(text))), 3)

    def test_steps_of_a_slurm_job_stay_apart(self):
        steps = [[start(WORLD, **slurm(rank, 2, 2, "unused", step)) for rank in (1, 0)] for step in (0, 1)]
        first, second = (addresses(self.world(2, *step)) for step in steps)
        self.assertNotEqual(first[0], second[0])

    def test_first_host_of_a_slurm_list(self):
        for nodes in ("127.0.0.[1-2]", "127.0.[0,5].[1,3-4],127.0.0.9", "127.0.0.1,127.0.0.[7-8]"):
            with self.subTest(nodes):
                ranks = [start(WORLD, **slurm(rank, 2, "1(x2)", nodes)) for rank in (0, 1)]
                self.assertEqual(addresses(self.world(2, *ranks, local=lambda _: 0))[0][0], "127.0.0.1")

    def test_a_script_may_copy_the_ranks_of_srun(self):
        ranks = [start(WORLD, RANK=r, WORLD_SIZE=2, **slurm(r, 2, "1(x2)", "127.0.0.[1-2]")) for r in (0, 1)]
        self.world(2, *ranks, local=lambda _: 0)

    def test_a_script_may_copy_the_ranks_of_mpirun_and_name_a_master(self):
        job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 20000 + os.getpid() % 9000}
        job |= {"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_LOCAL_RANK": 0, "OMPI_COMM_WORLD_LOCAL_SIZE": 1}
        self.world(2, *[start(WORLD, RANK=r, OMPI_COMM_WORLD_RANK=r, **job) for r in (0, 1)], local=lambda _: 0)

    def test_hosts_of_torchrun_may_disagree_on_restarts(self):
        job = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "LOCAL_RANK": 0, "MASTER_ADDR": "localhost"}
        job |= {"MASTER_PORT": 29500, "TORCHELASTIC_RUN_ID": JOB, "PMIX_NAMESPACE": "outer"}
        ranks = [
            start(WORLD, RANK=r, TORCHELASTIC_RESTART_COUNT=r, PMIX_RANK=r, **job, **slurm(r, 2, "1(x2)", "unused"))
            for r in (0, 1)
        ]
        for host, port in addresses(self.world(2, *ranks, local=lambda _: 0)):
            self.assertEqual(host, "localhost")
            self.assertGreaterEqual(int(port), 61000)

    def test_a_rank_of_an_earlier_run_is_not_let_in(self):
        job = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": JOB, "TUTTI_INIT_TIMEOUT": 0.5}
        ranks = [start(WORLD, RANK=rank, TORCHELASTIC_RESTART_COUNT=rank, **job) for rank in (0, 1)]
        self.assertIn("rank 1 did not come", self.output(*ranks, succeeds=False))

    def test_mpich_across_hosts_needs_an_address(self):
        job = {"PMI_SIZE": 2, "MPI_LOCALNRANKS": 1, "MPI_LOCALRANKID": 0}
        self.assertIn("set MASTER_ADDR", self.output(start(WORLD, PMI_RANK=0, **job), succeeds=False))
        for address in ({"MASTER_ADDR": "127.0.0.1"}, {"NCCL_COMM_ID": f"127.0.0.1:{20000 + os.getpid() % 9000}"}):
            self.world(2, *[start(WORLD, PMI_RANK=rank, **job, **address) for rank in (0, 1)], local=lambda _: 0)

    def test_several_hosts_without_a_secret_fail_at_once(self):
        job = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.2", "TUTTI_INIT_TIMEOUT": 5}
        text = self.output(start(WORLD, RANK=0, HOME="/dev/null", TUTTI_SECRET="", **job), succeeds=False)
        self.assertRegex(text, "error 2: .*/dev/null/.tutti/key.*TUTTI_SECRET")

    def test_bad_variables_are_named(self):
        for variables, message in (
            ({"RANK": 2, "WORLD_SIZE": 2}, "RANK: '2' is not a whole number from 0 to 1"),
            ({"RANK": 0, "WORLD_SIZE": "2x"}, "WORLD_SIZE: '2x'"),
            ({"RANK": 0, "WORLD_SIZE": 2, "LOCAL_RANK": -1}, "LOCAL_RANK: '-1'"),
            ({"WORLD_SIZE": 2}, "WORLD_SIZE is set, but no launcher gives both"),
        ):
            with self.subTest(message):
                self.assertIn(message, self.output(start(WORLD, **variables), succeeds=False))


@unittest.skipUnless(shutil.which("mpirun"), "mpirun is not installed")
class Mpirun(Case):
    def test_pmix_carries_each_id_with_or_without_mpi(self):
        for mode in ("alone", "mpi-before", "mpi-after"):
            with self.subTest(mode):
                text = self.world(3, start("mpirun", "-n", "3", WORLD, mode))
                self.assertEqual(text.count("PMIx carried the id"), 9)

    def test_across_pretend_hosts(self):
        on_own_host = ("sh", "-c", 'NCCL_SOCKET_IFNAME=lo NCCL_HOSTID=host$((PMIX_RANK / 2)) exec "$@"', "sh")
        self.world(3, start("mpirun", "-n", "3", *on_own_host, WORLD))
        perf = (TUTTI, "perf", "all_gather", "-b", "4K", "-e", "4K", "-t", "2")
        text = self.output(start("mpirun", "-n", "3", *on_own_host, *perf))
        self.assertIn("Out of bounds values : 0 OK", text)
        self.assertEqual(len(re.findall(r"Rank +\d+ Pid", text)), 6)

    def test_without_pmix(self):
        self.assertTrue(addresses(self.world(2, start("mpirun", "-n", "2", "env", "-u", "PMIX_RANK", WORLD))))

    def test_an_absent_rank_is_a_timeout(self):
        job = start("mpirun", "-n", "2", WORLD, "absent", TUTTI_INIT_TIMEOUT=0.3, TUTTI_STALL_REPORT=0.1)
        text = self.output(job, succeeds=False)
        self.assertIn("rank 0 has waited 0.1 s", text)
        self.assertIn("came within 0.3 s (TUTTI_INIT_TIMEOUT)", text)

    def test_the_inner_launcher_counts(self):
        self.world(3, start("mpirun", "-n", "1", TUTTI, "run", "-n", "3", "--", WORLD))


@unittest.skipUnless(shutil.which("torchrun"), "torchrun is not installed")
class Torchrun(Case):
    def test_a_restart(self):
        flags = "--standalone --local-addr 127.0.0.1 --nproc-per-node 3 --max-restarts 1 --no-python"
        self.world(3, start("torchrun", *flags.split(), WORLD, "fail-first-run"))

    def test_two_nodes(self):
        flags = f"--nnodes 2 --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {20000 + os.getpid() % 9000}"
        nodes = [start("torchrun", *flags.split(), "--node-rank", node, "--no-python", WORLD) for node in "01"]
        self.world(4, *nodes, local=lambda rank: rank % 2)


if __name__ == "__main__":
    summary = unittest.main(argv=[sys.argv[0], "-v", *sys.argv[3:]], exit=False).result
    sys.exit(1 if not summary.wasSuccessful() else SKIPPED_EXIT if len(summary.skipped) >= summary.testsRun else 0)
