"""Tests of `tutti topo`, and of what the library does with a topology. TUTTI_BUILD names the build folder."""

import html
import json
import os
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

BUILD = Path(os.environ["TUTTI_BUILD"]).resolve()
TUTTI = BUILD / "bin/tutti"
FIXTURES = Path(__file__).parent / "fixtures"
TWO_HOSTS = FIXTURES / "two_hosts.log"
PCIE = FIXTURES / "pcie.xml"
SKELETON = FIXTURES / "skeleton.xml"
MOCK_DRIVER = {"LD_LIBRARY_PATH": BUILD / "tests/topo/driver"}
HOSTILE = '</script><img src=x onerror="document.title=1">\\N&amp;"];evil[a="'


def run(*words, feed=b"", status=0, **variables):
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("NCCL_", "TUTTI_"))}
    done = subprocess.run(
        [str(word) for word in words],
        input=feed.encode() if isinstance(feed, str) else feed,
        capture_output=True,
        env=clean | {name: str(value) for name, value in variables.items()},
        timeout=200,
    )
    done.stdout, done.stderr = done.stdout.decode(errors="replace"), done.stderr.decode()
    assert done.returncode == status, (words, done.returncode, done.stdout[-2000:], done.stderr[-2000:])
    return done


def topo(*words, **more):
    return run(TUTTI, "topo", *words, **more)


def with_two_sockets(folder):
    """Gives the words that run a command with a /sys in which the mock driver's GPUs 0 and 1 share a switch on one
    socket, and 2 and 3 hang from the other."""
    words = ["unshare", "-rm", "sh", "-c", 'mount --bind "$0" /sys && exec "$@"', folder / "sys"]
    switch = "pci0000:0d/0000:0d:01.0/0000:0e:00.0"
    files = {f"system/node/node{node}/cpumap": f"{1 << node:08x}" for node in (0, 1)} | {f"{switch}/numa_node": 0}
    (folder / "sys/bus/pci/devices").mkdir(parents=True)
    for node, vendor, path in (
        (0, "0x10de", f"{switch}/0000:0f:00.0/0000:10:00.0"),
        (0, "0x10de", f"{switch}/0000:0f:01.0/0000:11:00.0"),
        (1, "0x10de", "pci0000:12/0000:12:00.0"),
        (1, "0x10de", "pci0000:12/0000:13:00.0"),
        (1, "0x1a03", "pci0000:12/0000:14:00.0"),
    ):
        files |= {f"{path}/class": "0x030200", f"{path}/vendor": vendor, f"{path}/numa_node": node}
        (folder / "sys/bus/pci/devices" / Path(path).name).symlink_to(f"../../../devices/{path}")
    for name, line in files.items():
        (folder / "sys/devices" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "sys/devices" / name).write_text(f"{line}\n")
    if subprocess.run([*words, "true"], capture_output=True).returncode != 0:
        raise unittest.SkipTest("this user may not mount /sys")
    return words


def as_json(*words, **more):
    return json.loads(topo(*words, "--format", "json", **more).stdout)


def links(communicator):
    return {(link["src"], link["dst"], link["transport"], link["gdr"]) for link in communicator["links"]}


def locations(communicator):
    return [f"{member['host']}/{member['device']}" for member in communicator["members"]]


def essence(job):
    return job["hosts"], [
        (one["ranks"], locations(one), links(one), one["rings"], one["trees"]) for one in job["communicators"]
    ]


def edges(*words, **more):
    """The labelled edges of the picture: (source, destination, label, colour, style)."""
    dot = topo(*words, "--format", "dot", **more).stdout
    names = dict(re.findall(r'^(n\d+) \[.*label=(?:"|<<b>)([^"<]*)', dot, re.M))
    found = re.findall(r'^(n\d+) -> (n\d+) \[color="(\w+)" style=(\w+) label="([^"]+)"', dot, re.M)
    return [(names[source], names[end], label, colour, style) for source, end, colour, style, label in found]


def texts_of(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


class Case(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)

    def write(self, name, content):
        (self.folder / name).write_text(content)
        return self.folder / name

    def refused(self, message, *words, **more):
        self.assertIn(message, topo(*words, status=2, **more).stderr)


class Logs(Case):
    def test_links_rings_and_trees(self):
        job = as_json("log", TWO_HOSTS)
        self.assertEqual((job["library"], job["version"], job["warnings"]), ("NCCL", "2.21.5", []))
        (world,) = job["communicators"]
        self.assertEqual(locations(world), ["amber/0", "amber/1", "birch/0", "birch/1"])
        local = {(0, 1, "P2P", False), (1, 0, "P2P", False), (2, 3, "SHM", False), (3, 2, "SHM", False)}
        remote = {(a, b, "NET", True) for a, b in [(1, 2), (3, 0), (0, 2), (2, 0)]} | {(3, 0, "NET", False)}
        self.assertEqual(links(world), local | remote)
        poor = [(link["src"], link["dst"]) for link in world["links"] if link["poor"]]
        self.assertEqual(poor, [(2, 3), (3, 0), (3, 2)])
        self.assertEqual([ring["order"] for ring in world["rings"]], [[0, 1, 2, 3]] * 2)
        self.assertEqual(world["trees"][1]["edges"], [[0, 1], [2, 0], [2, 3]])

    def test_every_way_of_saving_gives_the_same(self):
        for fixture in TWO_HOSTS, FIXTURES / "no_ids.log", FIXTURES / "first_use.log":
            log = fixture.read_text()
            lines = log.splitlines()
            clean = essence(as_json("log", fixture))
            prefixes = ["[default3]:", "(Worker pid=7, ip=10.0.0.1) ", "[pod/w-0/main] 2025-01-02T03:04:05.1Z ", "a | "]
            forms = ["".join(prefix + line + "\n" for line in lines) for prefix in prefixes] + [
                "".join(f"\x1b[34m{line}\x1b[0m\r\n\r\n" for line in lines),
                "".join(f" 12%|#   | 3/25\r{line}\n" for line in lines),
                "".join(json.dumps({"log": line + "\n", "stream": "stdout"}) + "\n" for line in lines),
                "".join(json.dumps({"log": line + "\n"}).replace(">", "\\u003e") + "\n" for line in lines),
                json.dumps({"stdout": log}).replace("/", "\\/").replace("NCCL", "\\u004eCCL"),
                json.dumps({"events": [{"at": 1, "message": f"\x1b[1m{line}"} for line in lines]}, indent=2),
                json.dumps({"progress": "x" * 999 + "\r", "lines": ["y" * 999] * 1100 + lines}),
                "".join("12:00 " + json.dumps({"log": json.dumps({"text": line})}) + "\n" for line in lines),
                json.dumps([log]).encode("utf-16"),
                "".join(f'{{"loss": 0.3}} 5" {line}\n' for line in lines),
                log.encode("utf-8-sig").rstrip(),
                log.encode("utf-16"),
                log.replace(" ", "\N{NO-BREAK SPACE}"),
            ]
            for form in forms:
                with self.subTest(fixture=fixture.name, form=form[:60]):
                    job = as_json("log", feed=form)
                    self.assertEqual((essence(job), job["warnings"]), (clean, []))

    def test_a_file_for_each_rank(self):
        lines = TWO_HOSTS.read_text().splitlines(keepends=True)
        files = [self.write(rank, "".join(line for line in lines if line[0] == rank)) for rank in "3102"]
        self.assertEqual(essence(as_json("log", "-i", *files)), essence(as_json("log", TWO_HOSTS)))

    def test_a_programs_unfinished_line_is_not_a_host(self):
        log = TWO_HOSTS.read_text().replace(
            "1: amber:4101:4201 [1] NCCL INFO Chan", "sum  -1amber:4101:4201 [1] NCCL INFO Chan", 1
        )
        job = as_json("log", feed=log)
        self.assertEqual((essence(job), job["warnings"]), (essence(as_json("log", TWO_HOSTS)), []))

    def test_one_name_may_end_with_another(self):
        job = as_json("log", feed=TWO_HOSTS.read_text().replace("birch", "big-amber"))
        self.assertEqual(job["hosts"], ["amber", "big-amber"])
        start = "".join(
            f"{host}:{pid}:1 [0] NCCL INFO Bootstrap\n" for host in ("amber", "clamber") for pid in (4100, 4101)
        )
        job = as_json("log", feed=start * 3 + TWO_HOSTS.read_text().replace("birch", "clamber"))
        self.assertEqual(locations(job["communicators"][0]), ["amber/0", "amber/1", "clamber/0", "clamber/1"])

    def test_communicators_without_ids_are_told_apart(self):
        found = as_json("log", FIXTURES / "no_ids.log")["communicators"]
        self.assertEqual(
            [(locations(one), {link[2] for link in links(one)}) for one in found],
            [
                (["amber/0", "amber/1"], {"P2P"}),
                (["birch/0", "birch/1"], {"SHM"}),
                (["amber/0", "birch/0"], {"NET"}),
                (["amber/1", "birch/1"], {"NET"}),
            ],
        )

    def test_connections_on_first_use_find_their_split(self):
        job = as_json("log", FIXTURES / "first_use.log")
        near, far = ({(0, 1, kind, gdr), (1, 0, kind, gdr)} for kind, gdr in [("P2P", False), ("NET", True)])
        self.assertEqual([links(one) for one in job["communicators"]], [set(), near, near, far, far])
        self.assertEqual(locations(job["communicators"][4]), ["amber/1", "birch/1"])
        # Without the rings' orders, rank 0's connection to rank 1 suits the world as well.
        vague = re.sub(r".*Channel ../0[12] .*", "", (FIXTURES / "first_use.log").read_text())
        self.assertIn("the newest was taken", as_json("log", feed=vague)["warnings"][0])

    def test_nccl_2_4(self):
        (world,) = as_json("log", FIXTURES / "nccl_2_4.log")["communicators"]
        self.assertEqual(links(world), {(0, 1, "P2P", False), (1, 2, "NET", False), (2, 0, "NET", False)})
        self.assertEqual((world["rings"][0]["order"], world["trees"][0]["edges"]), ([0, 1, 2], [[0, 1], [0, 2]]))

    def test_rccl_with_a_host_missing(self):
        job = as_json("log", FIXTURES / "rccl_one_host_of_two.log")
        (world,) = job["communicators"]
        self.assertEqual((job["library"], world["ranks"], world["logged_ranks"]), ("RCCL", 4, 2))
        self.assertEqual(links(world), {(0, 1, "P2P", False), (1, 3, "NET", True), (2, 0, "NET", True)})

    def test_rccls_explorer(self):
        (world,) = as_json("log", FIXTURES / "rccl_explorer.log")["communicators"]
        self.assertEqual(locations(world), ["node0/0", "node0/1", "node1/0"])
        self.assertEqual(links(world), {(0, 1, "SHM", False), (1, 2, "NET", True), (2, 0, "NET", False)})

    def test_rings_come_from_connections_when_the_order_is_cut_short(self):
        log = topo("explore", "hgx-a100", "--nodes", 4).stdout
        whole = as_json("log", feed=log)["communicators"][0]["rings"]
        cut = re.sub(r"(Channel \d+/\d\d :(?: \d+){20}).*", r"\1", log)
        self.assertNotEqual(cut, log)
        self.assertEqual(as_json("log", feed=cut)["communicators"][0]["rings"], whole)

    def test_a_job_that_hung_while_connecting(self):
        log = "".join(line for line in (FIXTURES / "nccl_2_4.log").read_text().splitlines(True) if "Init" not in line)
        self.assertIn("Communicator 0: at least 3 ranks on 2 hosts; links: 1 P2P", topo("log", feed=log).stdout)

    def test_many_runs_in_one_log(self):
        summary = topo("log", feed=(FIXTURES / "nccl_2_4.log").read_text() * 3000).stdout
        self.assertIn("3000 communicators like number 0: 3 ranks on 2 hosts", summary)
        self.assertIn("6000 poor links", summary)

    def test_summary_and_check(self):
        summary = topo("log", TWO_HOSTS).stdout
        self.assertRegex(summary, r"by 2 hosts: amber, birch\nCommunicator 0: 4 ranks")
        self.assertRegex(summary, r"2->3 3->2\n  Likely cause: Other pairs have P2P.*\n(    .*\n)*  Try: ")
        self.assertRegex(summary, r"3->0\n  Likely cause: GPU RDMA works on this host")
        self.assertIn("no RDMA device was found", topo("log", FIXTURES / "nccl_2_4.log").stdout)
        setting = "birch:4100:4200 [0] NCCL INFO NCCL_P2P_DISABLE set by environment to 1.\n"
        self.assertIn("Try: Unset NCCL_P2P_DISABLE.", topo("log", feed=setting + TWO_HOSTS.read_text()).stdout)
        topo("log", "--check", TWO_HOSTS, status=1)
        topo("log", "--check", FIXTURES / "no_ids.log", "--comm", 0)
        self.assertIn("No poor links", topo("log", "--check", FIXTURES / "first_use.log").stdout)

    def test_a_log_without_links_is_not_called_good(self):
        log = re.sub(".* via .*", "", TWO_HOSTS.read_text())
        self.assertIn("no links were logged", topo("log", "--check", feed=log, status=2).stderr)
        summary = topo("log", feed=log).stdout
        self.assertTrue(summary.endswith("no links logged\nNo links were logged, so none could be judged.\n"), summary)

    def test_large_communicators_come_first(self):
        alone = "".join(
            f"oak:{n}:1 [{n}] NCCL INFO comm 0x1 rank 0 nranks 1 cudaDev {n} busId {n} commId 0x{n} - Init COMPLETE\n"
            for n in range(1, 61)
        )
        log = alone + pair("2.21.5", "P2P/IPC") + TWO_HOSTS.read_text()
        self.assertRegex(
            topo("log", feed=log).stdout,
            r"\nCommunicator 61: 4 ranks.*\nCommunicator 60: 2 ranks.*\nCommunicators 0-59: 1 rank each.*\n\nPoor",
        )
        self.assertEqual(len(edges("log", feed=log)), 10 + 2)


def pair(version, via, *clues, receive=None):
    """A log of two ranks, which are on two hosts if `via` is a network. Each says every clue."""
    log = ""
    for rank in 0, 1:
        lines = [
            f"{'RCCL' if 'hip' in version else 'NCCL'} version {version}",
            *clues,
            f"comm 0x1 rank {rank} nranks 2 cudaDev 0 busId {rank + 1}b000 commId 0x7 - Init START",
        ]
        if via.startswith("NET"):
            lines.append(f"Channel 00/0 : {1 - rank}[0] -> {rank}[0] [receive] via {receive or via}")
        lines.append(f"Channel 00/0 : {rank}[0] -> {1 - rank}[0] {'[send] ' * via.startswith('NET')}via {via}")
        lines.append("Connected all rings")
        log += "".join(f"host{rank * via.startswith('NET')}:7{rank}:1 [0] NCCL INFO {line}\n" for line in lines)
    return log


def setting(name, value):
    return f"NCCL_{name} set by environment to {value}"


class Advice(Case):
    def check(self, log, wanted, unwanted="^$"):
        with self.subTest(wanted=wanted, log=log[:200]):
            link = next(link for link in as_json("log", feed=log)["communicators"][0]["links"] if link["poor"])
            self.assertRegex(f"{link['cause']} {link['advice']}", wanted)
            self.assertNotRegex(link["advice"], unwanted)

    def test_shared_memory(self):
        for version, clues, wanted, unwanted in [
            ("2.22.3", [setting("P2P_LEVEL", "LOC")], "Unset NCCL_P2P_DISABLE and NCCL_P2P_LEVEL", "SYS"),
            ("2.23.4", [setting("P2P_LEVEL", "LOC")], "Unset NCCL_P2P_LEVEL", "DISABLE"),
            ("2.27.7", [setting("P2P_LEVEL", "SYS")], "nvidia-smi", "LEVEL"),
            ("2.22.3+hip6.2", [setting("P2P_LEVEL", "SYS")], "rocm-smi", "nvidia"),
            ("2.27.7", [setting("P2P_LEVEL", "PHB")], "NCCL_P2P_LEVEL=SYS", "Unset|PHB"),
            ("2.27.7", [setting("P2P_LEVEL", "NVL")], "Unset it", "NVL"),
            ("2.5.7", [], "NCCL_P2P_LEVEL=5", "SYS"),
            ("2.32.3+tutti0.2.0", [], "for all of them.*NCCL_P2P_LEVEL=SYS", "nvidia-smi"),
            ("2.28.9", [setting("P2P_LEVEL", "PIX"), "P2P not supported between GPU0 and GPU1"], "driver", "LEVEL"),
        ]:
            self.check(pair(version, "SHM/direct", *clues), wanted, unwanted)

    def test_a_distance_is_read_by_its_version(self):
        for version, gpu, distance, level in [
            ("2.7.8", "1b000", 4, "PHB"),
            ("2.7.8", "1b000", 5, "SYS"),
            ("2.11.4", "1b000", 5, "PHB"),
            ("2.21.5", "1b000", 6, "PHB"),
            ("2.21.5", "1b000", 7, "SYS"),
            ("2.26.2", "0", 7, "PHB"),
            ("2.27.7", "0", 8, "PHB"),
            ("2.27.7", "0", 9, "SYS"),
        ]:
            far = f"GPU Direct RDMA Disabled for GPU {gpu} / HCA 1 (distance {distance} > 3)"
            unused = f"GPU Direct RDMA Disabled for GPU {gpu} / HCA 0 (distance 9 > 3)"
            log = pair(version, "NET/IB/1", far, far.replace(gpu, "2b000" if gpu != "0" else "1", 1), unused)
            self.check(log, f"is {level}, .*NCCL_NET_GDR_LEVEL={level}", "peermem")
        far = "GPU Direct RDMA Disabled for GPU/0-9 (rank 1) - NET/0-11 (distance 9 > 6)"
        self.check(pair("2.29.2", "NET/IB/11", far), "is SYS")
        far = "NET/IB : GPU Direct RDMA Disabled for GPU 2b000 / HCA 0 (distance 2 >= 2)"
        self.check(pair("2.5.7", "NET/IB/0", far), "is PHB.*NCCL_NET_GDR_LEVEL=3")

    def test_gpu_rdma(self):
        lacks, dma_buf = "NET/IB : GPU Direct RDMA Disabled for HCA 0 'mlx5_0'", "DMA-BUF is available on GPU device 0"
        for version, clues, wanted, unwanted in [
            ("2.21.5", [], "peermem.*DMA-BUF.*LEVEL=PHB", "^$"),
            ("2.12.10", [], "peermem", "DMA-BUF"),
            ("2.21.5", [dma_buf], "LEVEL=PHB", "DMA-BUF|peermem"),
            ("2.21.5", [dma_buf, lacks], "NIC does not", "LEVEL|open kernel"),
            ("2.21.5", [lacks.replace("HCA 0", "HCA 1"), dma_buf], "LEVEL=PHB", "peermem"),
            ("2.21.5", [lacks, setting("NET_GDR_LEVEL", "PIX")], "peermem", "LEVEL"),
            ("2.21.5", [lacks, setting("DMABUF_ENABLE", "0.")], "Unset NCCL_DMABUF_ENABLE", "LEVEL"),
            ("2.21.5", [setting("NET_GDR_LEVEL", "SYS")], "peermem", "LEVEL"),
            ("2.21.5", [setting("NET_GDR_LEVEL", "PHB"), dma_buf], "LEVEL=SYS", "PHB"),
            ("2.21.5", [setting("NET_GDR_LEVEL", "LOC")], "Unset NCCL_NET_GDR_LEVEL", "SYS"),
            ("2.22.3+hip6.2", ["Dmabuf feature disabled without it"], "NCCL_DMABUF_ENABLE=1", "nvidia"),
            ("2.22.3+hip6.2", [], "amdgpu", "DMABUF"),
        ]:
            self.check(pair(version, "NET/IB/0", *clues), wanted, unwanted)

    def test_sends_alone(self):
        for version, clues, wanted, unwanted in [
            ("2.21.5", [], "older than Ampere.*NCCL_NET_GDR_READ=1", "LEVEL"),
            ("2.18.5", [], r"no NVLink\. .*NCCL_NET_GDR_READ=1", "LEVEL"),
            ("2.21.5", [setting("NET_GDR_READ", "0.")], "Unset NCCL_NET_GDR_READ", "LEVEL"),
        ]:
            self.check(pair(version, "NET/IB/0", *clues, receive="NET/IB/0/GDRDMA"), wanted, unwanted)

    def test_sockets(self):
        none = "NET/IB : No device found."
        self.check(pair("2.21.5", "NET/Socket/0", none), "name the fastest interface")
        self.check(pair("2.21.5", "NET/Socket/0", none, setting("SOCKET_IFNAME", "eth1")), "ibv_devinfo", "IFNAME")
        self.check(pair("2.21.5", "NET/Socket/0", none, "NCCL_IB_HCA set to mlx9"), "matches NCCL_IB_HCA=mlx9")

    def test_tutti_across_hosts(self):
        version, direct = "2.32.3+tutti0.2.0", "TUTTI_GPU_DIRECT set to 1"
        uses = "rank 0 uses GPUDirect for collectives"
        cannot = uses.replace("uses", "cannot register memory to use")
        for via, clues, wanted, unwanted in [
            ("NET/Socket/0", [direct, uses], "TCP sockets.*plugin", "GPU_DIRECT"),
            ("NET/Socket/0", ["NCCL_NET set to Socket"], "Unset NCCL_NET", "GPU_DIRECT"),
            ("NET/UCX/1", ["TUTTI_GPU_DIRECT set to 0"], "TUTTI_GPU_DIRECT=0 turns", "LEVEL"),
            ("NET/UCX/1", ["GPUDirect is off for rank 0: rank 1 does not have it"], "found at start-up", "LEVEL"),
            ("NET/Libfabric/1", [direct], "No collective used GPUDirect", "LEVEL"),
            ("NET/Libfabric/1", [direct, cannot], "could not register.*peermem", "LEVEL"),
        ]:
            self.check(pair(version, via, *clues), wanted, unwanted)
        link = as_json("log", "--check", feed=pair(version, "NET/UCX/1", direct, uses))["communicators"][0]["links"][0]
        self.assertEqual((link["gdr"], link["src_nics"]), (True, ["NIC 1"]))
        for clue in "staging through host memory: no peer access", "writes from rank 1 do not reach the GPU of rank 0":
            self.check(pair(version, "SHM/direct", clue), "cannot reach", "LEVEL")

    def test_one_hosts_settings_do_not_explain_anothers_links(self):
        log = f"amber:4100:4200 [0] NCCL INFO {setting('P2P_DISABLE', 1)}\n" + TWO_HOSTS.read_text()
        self.check(log, "Other pairs have P2P", "DISABLE")


class BadLogs(Case):
    def test_a_log_that_lost_lines_cannot_pass(self):
        good = topo("explore", "hgx-a100", "--nodes", 2).stdout
        topo("log", "--check", feed=good)
        repeated = "\x1b[32m [repeated 7x across cluster]\x1b[0m"
        for log, message in [
            (good.replace("all rings\n", f"all rings{repeated}\n", 1), "RAY_DEDUP_LOGS=0"),
            (good + "systemd-journald[9]: Suppressed 12 messages from job.service\n", "Lines were dropped"),
            (good.replace("all trees\n", "all ", 1), "damaged"),
            (good + '{"log": "a:1:1 [0] NCCL INFO one\\na:1:1 [0] NCCL IN', "JSON string"),
            (re.sub(r".* 0\[0\] -> \d\[\d\] via P2P.*\n", "", good), "lost lines"),
            (re.sub(r"node1:.*\[receive\].*\n", "", good), "lost lines"),
        ]:
            with self.subTest(message):
                done = topo("log", "--check", feed=log, status=2)
                self.assertIn(message, " ".join(done.stderr.split()))
                self.assertNotIn("No poor links", done.stdout)
        one_host = topo("log", "--check", feed=re.sub("node1:.*", "", good)).stdout
        self.assertIn("No poor links among the ranks in the log", one_host)

    def test_no_tear_invents_a_link_a_host_or_a_communicator(self):
        log = re.sub("amber|birch", r"gpu-\g<0>-0", TWO_HOSTS.read_text())
        lines = [f" 2: {line}" for line in log.splitlines()]
        whole = as_json("log", feed="\n".join(lines))
        at = max(number for number, line in enumerate(lines[:-1]) if line.endswith("GDRDMA"))
        for cut in range(1, len(lines[at])):
            torn = [lines[at][:cut] + lines[at + 1], lines[at][cut:]]
            with self.subTest(torn):
                job = as_json("log", feed="\n".join([*lines[:at], *torn, *lines[at + 2 :]]))
                self.assertEqual((job["hosts"], len(job["communicators"])), (whole["hosts"], 1))
                self.assertLessEqual(links(job["communicators"][0]), links(whole["communicators"][0]))

    def test_torn_lines_give_what_is_certain_and_a_warning(self):
        done = topo("log", FIXTURES / "torn.log", "--format", "json")
        self.assertIn("damaged", done.stderr)
        job = json.loads(done.stdout)
        (world,) = job["communicators"]
        self.assertEqual(job["hosts"], ["oak"])
        self.assertEqual(
            {link[:3] for link in links(world)}, {(0, 1, "SHM"), (1, 0, "SHM"), (1, 2, "P2P"), (2, 1, "P2P")}
        )

    def test_nothing_usable(self):
        for content in "", "loss 0.3\n", "a:1:1 [0] NCCL INFO Using network IB\n", bytes(range(256)):
            self.refused("NCCL_DEBUG=INFO", "log", "-o", self.folder / "out.svg", feed=content)
        self.assertEqual(list(self.folder.iterdir()), [])
        self.refused("zcat", "log", feed=b"\x1f\x8b\x08")
        self.refused("No such file", "log", self.folder / "absent")
        self.refused("Is a directory", "log", self.folder)

    def test_an_overlong_line_is_skipped(self):
        job = as_json("log", feed="x" * (3 << 20) + "\n" + TWO_HOSTS.read_text())
        self.assertEqual(job["warnings"], ["Skipped 1 line longer than 1 MiB."])
        self.assertEqual(job["communicators"][0]["links"][0]["line"], "standard input:18")

    def test_usage(self):
        self.refused("must be svg", "log", TWO_HOSTS, "-o", self.folder / "out.jpg")
        self.refused("numbered 0 to 0", "log", TWO_HOSTS, "--comm", 1)
        self.refused("channel 2", "log", TWO_HOSTS, "--channel", 2, "--format", "dot")
        self.refused("No space left", "log", TWO_HOSTS, "--format", "json", "-o", "/dev/full")
        self.refused("Install graphviz", "log", TWO_HOSTS, "--format", "svg", PATH=self.folder)
        log = self.write("job.log", TWO_HOSTS.read_text())
        self.refused("would be overwritten", "log", log, "-o", log)


class Pictures(Case):
    def test_colours_styles_and_merged_channels(self):
        drawn = edges("log", TWO_HOSTS)
        ring = [
            ("0", "1", "P2P", "forestgreen", "solid"),
            ("1", "2", "NET+GDR", "forestgreen", "dashed"),
            ("2", "3", "SHM", "red", "solid"),
            ("3", "0", "NET no GDR", "red", "dashed"),
        ]
        self.assertEqual((drawn[:4], len(drawn)), (ring, 4 + 3 + 3))
        self.assertEqual(len(edges("log", TWO_HOSTS, "--channel", 1)), 4 + 3)
        texts = texts_of(topo("log", TWO_HOSTS, "--format", "svg").stdout)
        self.assertLessEqual({"amber", "birch", "Ring, channels 0, 1", "Tree, channel 1"}, set(texts))

    def test_poor_links_are_heavy(self):
        drawn = re.findall(r"^n\d+ -> .*", topo("log", TWO_HOSTS, "--format", "dot").stdout, re.M)
        self.assertEqual({('"red"' in edge, "penwidth" in edge) for edge in drawn}, {(True, True), (False, False)})

    def test_gpus_with_one_number_go_by_bus_id(self):
        texts = texts_of(topo("log", "--format", "svg", feed=pair("2.21.5", "P2P/IPC")).stdout)
        self.assertLessEqual({"bus 1b000", "bus 2b000"}, set(texts))
        self.assertIn("GPU 0", texts_of(topo("log", "--format", "svg", feed=pair("2.21.5", "NET/IB/0")).stdout))

    def test_a_network_edge_names_its_nic(self):
        for nics, name in [
            ("[0]mlx5_0:1/IB [1]mlx5_4:1/IB [RO]; OOB eth0:10.0.0.1<0>", "mlx5_4"),
            ("[0]={[0] a:1/RoCE, [1] b:1/RoCE} [1]={[2] c:1/RoCE, [3] d:1/RoCE} ; OOB eth0", "c+d"),
            ("[0]mlx5_0:1/IB", "NIC 1"),
        ]:
            log = pair("2.21.5", "NET/IBext_v8/1/GDRDMA", f"NET/IB : Using {nics}")
            self.assertIn(name, texts_of(topo("log", "--format", "svg", feed=log).stdout))
            link = as_json("log", feed=log)["communicators"][0]["links"][0]
            self.assertEqual((link["src_nics"], link["dst_nics"]), ([name], [name]))

    def test_the_explorer_draws_each_shape_once(self):
        texts = texts_of(topo("explore", "hgx-h100", "--nodes", 2, "--format", "svg").stdout)
        titles = [text for text in texts if text.startswith(("Ring", "Tree"))]
        self.assertEqual(titles, ["Ring, channels 0, 8", "Tree, channel 0", "Tree, channel 8"])
        self.assertIn("Likewise channels 1-7, 9-15, in another order of each host's GPUs", texts)

    def test_unknown_is_grey(self):
        drawn = edges("log", FIXTURES / "rccl_one_host_of_two.log")
        self.assertIn(("3", "2", "unknown", "gray50", "solid"), drawn)
        self.assertNotIn("red", [edge[3] for edge in drawn])

    def test_the_ending_picks_the_format(self):
        starts = {"png": b"\x89PNG", "pdf": b"%PDF", "SVG": b"<?xml", "dot": b"digraph", "html": b"<!DOC", "json": b"{"}
        for ending, start in starts.items():
            topo("log", TWO_HOSTS, "-o", self.folder / f"out.{ending}")
            self.assertTrue((self.folder / f"out.{ending}").read_bytes().startswith(start), ending)
        self.assertIn("amber", texts_of(run("dot", "-Tsvg", self.folder / "out.dot").stdout))

    def test_names_stay_text(self):
        name = '"><b>&amp;\\N"];evil[a="'
        for nodes, label in (1, name), (17, 'a<i>"\\N&'):
            log = topo("explore", "pcie-8", "--nodes", nodes).stdout.replace("node0:", label + ":")
            self.assertIn(label, texts_of(topo("log", "--format", "svg", feed=log).stdout))
        xml = self.write("a.xml", PCIE.read_text().replace("mlx5_0", html.escape(name)))
        self.assertIn(f"{name}, GPU RDMA", texts_of(topo("explore", xml, "--format", "svg").stdout))

    def test_names_beyond_ascii(self):
        log = TWO_HOSTS.read_text().replace("amber", "é" * 30).replace("birch", "b\uffff")
        texts = texts_of(topo("log", "--format", "svg", feed=log).stdout)
        self.assertLessEqual({"é" * 6 + "..." + "é" * 12, r"b\xef\xbf\xbf"}, set(texts))

    def test_the_page_of_an_all_to_all_keeps_the_lines_that_can_be_shown(self):
        log = "".join(
            f"n{a // 50}:{a}:1 [0] NCCL INFO Channel 00/1 : {a}[0] -> {b}[0] [send] via NET/IB/0"
            + ("\n" if (a, b) == (99, 0) else "/GDRDMA\n")
            for a in range(100)
            for b in range(100)
            if a != b
        )
        page = topo("log", "--format", "html", feed=log).stdout
        (section,) = json.loads(re.search('id="data">(.*?)</script>', page, re.S)[1])["sections"]
        clickable = {pair for figure in section["panels"][0]["drawing"]["figures"] for pair in figure[-1]}
        self.assertEqual({line[0] for line in section["evidence"]}, clickable)
        self.assertIn("99 0", clickable)
        self.assertLess(len(clickable), 100)

    def test_4096_ranks_are_drawn_by_host(self):
        drawn = edges("explore", "pcie-8", "--nodes", 512, "--channel", 0)
        self.assertEqual(len(drawn), 512 + 511)
        self.assertEqual({edge[0] for edge in drawn}, {f"node{number}" for number in range(512)})


class Page(Case):
    SCRIPT = """<script>
      const choose = (id, index) => { byId(id).selectedIndex = index; byId(id).dispatchEvent(new Event("change")); };
      const titles = () => [...document.querySelectorAll("h2")].map((title) => title.textContent);
      const seen = { options: [...byId("communicator").options].map((option) => option.text) };
      choose("communicator", 1);
      choose("communicator", 0);
      seen.all = titles();
      choose("channel", 2);
      seen.one = titles();
      document.querySelector('.edge[data-pairs="2 3"]').dispatchEvent(new Event("click"));
      seen.lines = [...document.querySelectorAll("#evidence pre")].map((line) => line.textContent);
      seen.images = document.images.length;
      add(document.body, "output", {}, JSON.stringify(seen));
    </script>"""

    def test_choosing_and_clicking(self):
        browser = shutil.which("chromium") or shutil.which("chromium-browser")
        if browser is None:
            self.skipTest("Chromium is not installed")
        log = (FIXTURES / "nccl_2_4.log").read_text() + TWO_HOSTS.read_text().replace("\n2: ", f"\n{HOSTILE} ")
        page = topo("log", "--format", "html", feed=log).stdout
        self.assertNotRegex(page, r'https?://|<link|src="')
        flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
        shown = run(
            browser, *flags, f"--user-data-dir={self.folder}", self.write("a.html", page + self.SCRIPT).as_uri()
        )
        seen = json.loads(html.unescape(re.search("<output>(.*?)</output>", shown.stdout)[1]))
        self.assertEqual(seen["options"], ["Communicator 1", "Communicator 0"])
        self.assertEqual(len(seen["all"]), 4)
        self.assertEqual(seen["one"], ["Ring, channels 0, 1", "Tree, channel 1"])
        lines = log.splitlines()
        number = next(at for at, line in enumerate(lines) if "Channel 01 : 2[0] -> 3[1]" in line)
        self.assertEqual((seen["lines"], seen["images"]), ([f"standard input:{number + 1}  {lines[number]}"], 0))


class Explore(Case):
    def test_paths_and_nics(self):
        found = as_json("explore", PCIE)
        self.assertEqual([found[key] for key in ("cpus", "gpus", "nics", "ring_bandwidth")], [2, 4, 1, 10])
        self.assertEqual(
            [tuple(path.values()) for path in found["devices"][0]["paths"][1:3]],
            [("PIX", 12, True), ("SYS", 10, False)],
        )
        self.assertEqual(
            [(gpu["nic"]["type"], gpu["nic"]["gdr"]) for gpu in found["devices"][1:3]], [("PIX", True), ("SYS", False)]
        )
        self.assertIn("between CPU 1 and CPU 0", found["bottleneck"])
        self.assertIn("mlx5_0 (6.25 GB/s)", as_json("explore", PCIE, "--nodes", 2)["bottleneck"])
        self.assertTrue(as_json("explore", PCIE, NCCL_P2P_LEVEL="SYS")["devices"][0]["paths"][2]["p2p"])

    def test_models_have_whole_rings_and_trees_that_the_log_reader_finds_again(self):
        bandwidths = {
            "hgx-a100": (240, 192),
            "hgx-h100": (360, 360),
            "hgx-b200": (720, 384),
            "mi300x": (336, 384),
            "pcie-8": (20, 21),
        }
        for (model, expected), nodes in zip(bandwidths.items(), (2, 3, 4, 5, 6), strict=True):
            with self.subTest(model=model):
                found = as_json("explore", model, "--nodes", nodes)
                self.assertEqual((found["ring_bandwidth"], found["cluster_bandwidth"]), expected)
                for ring, parents in zip(found["rings"], found["trees"], strict=True):
                    self.assertEqual(sorted(ring), list(range(8 * nodes)))
                    reached = [parents.index(-1)]
                    for rank in reached:
                        reached += [child for child, parent in enumerate(parents) if parent == rank]
                    self.assertEqual(len(reached), 8 * nodes)
                job = as_json("log", feed=topo("explore", model, "--nodes", nodes).stdout)
                (world,) = job["communicators"]
                self.assertEqual(([ring["order"] for ring in world["rings"]], job["warnings"]), (found["rings"], []))
                self.assertEqual(any(link["poor"] for link in world["links"]), model == "pcie-8")

    def test_a_mesh_is_filled_with_rings(self):
        def gpu(number):
            peers = "".join(f'<nvlink target="{peer}" count="4" tclass="0x030200"/>' for peer in range(1, 5))
            return f'<pci busid="{number}"><gpu sm="80">{peers}</gpu></pci>'

        xml = "<system><cpu>" + "".join(map(gpu, range(1, 5))) + "</cpu></system>"
        found = as_json("explore", "-", "--nodes", 2, feed=xml)
        self.assertEqual(found["ring_bandwidth"], 3 * 4 * 20)
        self.assertRegex(" ".join(found["notes"]), "back to their own GPU.*no NIC")

    def test_narrow_nvlinks_use_every_nic(self):
        xml = topo("explore", "hgx-h100", "--format", "xml").stdout.replace('count="18"', 'count="8"')
        summary = topo("explore", "-", "--nodes", 2, "--brief", feed=xml).stdout
        self.assertEqual(len(set(re.findall(r"in by (\w+)", summary))), 8)
        self.assertIn("8 rings of 20 GB/s", summary)

    def test_hosts_in_one_nvlink_domain(self):
        def domain(links):
            gpu = f'<pci busid="1"><gpu dev="0" sm="100"><nvlink count="{links}" tclass="0x068000"/></gpu></pci>'
            return f'<system><cpu host_hash="0x1">{gpu}</cpu><cpu host_hash="0x2">{gpu}</cpu></system>'

        output = topo("explore", "-", feed=domain(36)).stdout
        self.assertRegex(output, r"(?s)2 hosts in one NVLink domain.*Host 0 CPU 0.*Host 1 CPU 0.* -  NVL 1444\n")
        for nodes in 1, 2:
            job = as_json("log", feed=topo("explore", "-", "--nodes", nodes, feed=domain(18)).stdout)
            (world,) = job["communicators"]
            self.assertEqual(locations(world), [f"node{host}/0" for host in range(2 * nodes)])
            self.assertIn(["P2P/MNNVL"], [link["via"] for link in world["links"]])
        self.refused("give --nodes", "explore", "-", feed=domain(0))

    def test_a_skeleton(self):
        found = as_json("explore", SKELETON)
        self.assertEqual([found[key] for key in ("cpus", "gpus", "nics", "ring_bandwidth")], [2, 4, 2, 15])
        self.assertIn("0 NVLinks", found["notes"][0])
        found = as_json("explore", SKELETON, "--nvlinks", 12, "--nic-speed", 80, "--nodes", 2)
        self.assertEqual((found["ring_bandwidth"], found["cluster_bandwidth"]), (240, 20))

    def test_predictions(self):
        def all_reduce(nodes):
            rows = as_json("explore", "hgx-a100", "--nodes", nodes)["predictions"]
            self.assertEqual(len(rows), 8 * 30)
            return {row["bytes"]: row for row in rows if row["collective"] == "AllReduce"}

        alone, many = all_reduce(1), all_reduce(16)
        self.assertEqual(alone[8]["nccl"], {"algorithm": "Ring LL", "microseconds": 6.6 + 14 * 0.6})
        self.assertEqual(alone[1 << 32]["nccl"]["algorithm"], "Ring Simple")
        self.assertAlmostEqual(alone[1 << 32]["nccl"]["microseconds"], 2**32 * 14 / 8 / 240e3, delta=100)
        self.assertEqual([many[size]["nccl"]["algorithm"] for size in (8, 1 << 32)], ["Tree LL", "Ring Simple"])
        for size in 8, 1 << 32:
            self.assertGreater(many[size]["tutti"]["microseconds"], alone[size]["tutti"]["microseconds"])
        self.assertGreater(alone[1 << 32]["tutti"]["microseconds"], 2**32 / 240e3)

    def test_a_root_has_only_its_own_nic(self):
        rows = as_json("explore", "hgx-h100", "--nodes", 4)["predictions"]
        rooted = [row for row in rows if row["collective"] in ("Gather", "Scatter") and row["bytes"] == 1 << 32]
        self.assertEqual(len(rooted), 2)
        for row in rooted:
            for library in "nccl", "tutti":
                gigabytes_per_second = 2**32 * 24 / 32 / row[library]["microseconds"] / 1e3
                self.assertAlmostEqual(gigabytes_per_second, 45, delta=5, msg=library)


class BadXml(Case):
    def test_errors_have_their_line(self):
        xml = PCIE.read_text()
        cases = [
            (xml.replace("</nic>", "</nics>"), "line 14: malformed XML"),
            (xml.replace("</nic>", "</nics>").encode("utf-16"), "line 14: malformed XML"),
            (xml.replace('sm="86" rank="1"', 'sm="new"'), "line 9: the sm of <gpu> must be a number"),
            (xml.replace('speed="50000"', 'speed="nan"'), "line 13: the speed"),
            (xml[:300], "line 5: malformed XML"),
            ("", "there is no XML"),
            ("\n<graphs/>", "line 2: this is an NCCL_GRAPH_DUMP_FILE"),
            ("<system/>", "no <cpu>"),
            ('<system><cpu><pci busid="1"/></cpu></system>', "NCCL_TOPO_DUMP_FILE"),
        ]
        for content, message in cases:
            self.refused(message, "explore", "-", feed=content)

    def test_limits(self):
        def inside(elements):
            return f"<system><cpu>{elements}</cpu></system>"

        self.refused("at most 32 deep", "explore", "-", feed=inside("<pci>" * 200000 + "</pci>" * 200000))
        self.refused("at most 128 GPUs", "explore", "-", feed=inside("<pci><gpu/></pci>" * 129))
        self.refused("at most 16384 elements", "explore", "-", feed=inside("<a/>" * 20000))
        self.refused("at most 4 MiB", "explore", "/dev/zero")
        self.refused("at most 32768 ranks", "explore", PCIE, "--nodes", 9000)
        self.refused("hgx-h100", "explore", "no-such-model")


def path(*gpus, launcher=(), **variables):
    return run(*launcher, BUILD / "tests/bin/topo_gpu_path", *gpus, **variables).stdout.strip()


class Library(Case):
    def job(self, **variables):
        return run(TUTTI, "perf", "all_reduce", "--ranks", 3, "-b", 8, "-e", 8, TUTTI_DEVICE="host", **variables)

    def test_cpu_ranks_are_drawn_green(self):
        log = self.job(NCCL_DEBUG="INFO").stdout
        job = as_json("log", "--check", feed=log)
        self.assertEqual((job["library"], job["warnings"]), ("Tutti", []))
        self.assertEqual(
            links(job["communicators"][0]), {(a, b, "SHM", False) for a in range(3) for b in range(3) if a != b}
        )
        self.assertEqual([edge[2:] for edge in edges("log", feed=log)], [("SHM", "forestgreen", "solid")] * 3)

    def test_a_job_on_two_hosts(self):
        rank = f'NCCL_HOSTID=host$((RANK / 2)) exec "{TUTTI}" perf all_reduce -b 8 -e 8'
        settings = {"NCCL_DEBUG": "INFO", "TUTTI_DEVICE": "host", "NCCL_NET": "Socket"}
        log = run(TUTTI, "run", "-n", 4, "--", "sh", "-c", rank, **settings).stdout
        world = as_json("log", "--check", feed=log)["communicators"][0]
        self.assertEqual({link["via"][0] for link in world["links"]}, {"SHM", "NET/Socket/0"})
        self.assertEqual(locations(world), ["host0/0", "host0/0", "host1/0", "host1/0"])
        self.assertLessEqual({(0, 1, "SHM", False), (0, 2, "NET", False), (3, 1, "NET", False)}, links(world))
        self.assertIn(("0", "2", "NET", "forestgreen", "dashed"), edges("log", feed=log))

    def test_the_dump_is_this_machine_or_the_file_given(self):
        dump = self.folder / "dump.xml"
        self.job(NCCL_TOPO_DUMP_FILE=dump)
        self.assertEqual(dump.read_text(), topo("--format", "xml").stdout)
        self.job(NCCL_TOPO_DUMP_FILE=dump, NCCL_TOPO_FILE=PCIE)
        self.assertEqual(as_json("explore", dump), as_json("explore", PCIE))

    def test_bad_files(self):
        self.assertIn("ignoring NCCL_TOPO_FILE", self.job(NCCL_TOPO_FILE=self.folder / "absent").stderr)
        self.assertIn("ignoring NCCL_TOPO_DUMP_FILE", self.job(NCCL_TOPO_DUMP_FILE=self.folder / "a/b").stderr)
        both = self.write("both.xml", PCIE.read_text())
        self.assertIn("would overwrite", self.job(NCCL_TOPO_FILE=both, NCCL_TOPO_DUMP_FILE=both).stderr)
        self.assertIn(
            "bad.xml: line 2", self.job(NCCL_TOPO_FILE=self.write("bad.xml", "<system>\n</cpu>"), status=1).stderr
        )

    def test_the_file_decides_where_peer_access_applies(self):
        self.assertEqual(path(0, 2), "peer")
        self.assertEqual([path(0, other, NCCL_TOPO_FILE=PCIE) for other in (1, 2)], ["peer", "staged"])
        self.assertEqual(path(0, 2, NCCL_TOPO_FILE=PCIE, NCCL_P2P_LEVEL="SYS"), "peer")
        # The driver adds the NVLinks that a skeleton leaves out. On its AMD CPUs, two GPUs use P2P at any distance.
        skeleton = {"NCCL_TOPO_FILE": SKELETON, **MOCK_DRIVER}
        self.assertEqual([path(0, other, NCCL_P2P_LEVEL="PXB", **skeleton) for other in (2, 3)], ["peer", "staged"])
        self.assertEqual(
            [path(0, 3, **skeleton), path(0, 3, 3, **skeleton), path(0, 1, 3, **skeleton)], ["peer", "peer", "staged"]
        )

    def test_without_a_file_the_machine_decides_where_peer_access_applies(self):
        machine = {"launcher": with_two_sockets(self.folder), **MOCK_DRIVER}
        # GPUs 0 and 1 share a switch, 0 and 2 an NVLink, and 2 and 3 a socket. GPUs 0 and 3 share nothing.
        pairs = [(0, 2), (0, 1), (2, 3), (0, 3)]
        for level, within in [("NVL", 1), ("PXB", 2), ("PHB", 3), ("SYS", 4)]:
            found = [path(*pair, NCCL_P2P_LEVEL=level, **machine) for pair in pairs]
            self.assertEqual(found, ["peer"] * within + ["staged"] * (4 - within), level)
        self.assertEqual([path(0, 1, **machine), path(0, 1, 3, **machine)], ["peer", "staged"])


class Discovery(Case):
    def test_this_machine(self):
        self.assertGreaterEqual(as_json()["cpus"], 1)
        self.assertRegex(topo().stdout, r"\nCPU \d")
        self.assertIn("Devices", texts_of(topo("--format", "svg").stdout))

    def test_switches_sockets_and_nvlinks(self):
        dump = self.folder / "machine.xml"
        run(*with_two_sockets(self.folder), TUTTI, "topo", "-o", dump, **MOCK_DRIVER)
        found = as_json("explore", dump)
        self.assertEqual((found["cpus"], found["gpus"]), (2, 4))
        self.assertEqual([path["type"] for path in found["devices"][0]["paths"]], ["LOC", "PIX", "NVL", "SYS"])
        self.assertEqual(found["devices"][0]["paths"][2]["bandwidth"], 82.4)
        self.assertEqual(found["devices"][2]["paths"][3]["type"], "PHB")
        self.assertEqual([cpu.get("affinity") for cpu in ElementTree.parse(dump).getroot()], ["00000001", "00000002"])


if __name__ == "__main__":
    unittest.main()
