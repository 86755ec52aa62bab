"""`tutti run --gpus` on mock CUDA libraries, loaded the way Python loads them. TUTTI_MOCKS names their folder."""

import ast
import ctypes
import os
import subprocess
import textwrap
import unittest

from launching import LIBRARIES, TUTTI, python, run

MOCKS = os.environ["TUTTI_MOCKS"]

# For each device its card, through NVML before CUDA starts and then through the runtime.
LIST_GPUS = """
    import os, sys
    from ctypes import CDLL, byref, c_char_p, c_int, c_size_t, c_void_p
    if len(sys.argv) > 1:
        os.environ["CUDA_VISIBLE_DEVICES"] = sys.argv[1]
    def each(count, describe, kind):
        total = c_int()
        count(byref(total))
        values = [kind() for _ in range(total.value)]
        assert all(describe(index, byref(value)) == 0 for index, value in enumerate(values))
        return [value.value for value in values]
    nvml = CDLL("libnvidia-ml.so.1")
    handles = each(nvml.nvmlDeviceGetCount_v2, nvml.nvmlDeviceGetHandleByIndex_v2, c_size_t)
    board = lambda index, card: nvml.nvmlDeviceGetBoardId(c_void_p(handles[index]), card)
    boards = each(nvml.nvmlDeviceGetCount_v2, board, c_int)
    runtime = CDLL("libcudart.so.13")
    cards = each(runtime.cudaGetDeviceCount, lambda index, bus: runtime.cudaDeviceGetAttribute(bus, 0, index), c_int)
    getenv = CDLL(None).getenv
    getenv.restype = c_char_p
    assert getenv(b"CUDA_VISIBLE_DEVICES") == os.environb.get(b"CUDA_VISIBLE_DEVICES")
    assert getenv(b"CUDA_MODULE_LOADING") is None
    print((boards, cards))
"""


def with_gpus(*command: str, **variables: str) -> subprocess.CompletedProcess[str]:
    return run("--gpus", "4", "--", *command, LD_LIBRARY_PATH=MOCKS, **variables)


class Cards(unittest.TestCase):
    def list_gpus(self, *inner: str, **variables: str) -> tuple[list[int], list[int]]:
        result = with_gpus(*python(LIST_GPUS), *inner, **variables)
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        return ast.literal_eval(result.stdout)

    def test_assigned_in_turn(self) -> None:
        for cards, expected in {"1": [0, 0, 0, 0], "3": [0, 1, 2, 0], "8": [0, 1, 2, 3]}.items():
            with self.subTest(cards):
                self.assertEqual(self.list_gpus(MOCK_CARDS=cards), (expected, expected))

    def test_outer_list_chooses_real_cards(self) -> None:
        self.assertEqual(self.list_gpus(MOCK_CARDS="4", CUDA_VISIBLE_DEVICES="3,1"), ([3, 1, 3, 1], [3, 1, 3, 1]))
        self.assertEqual(self.list_gpus(MOCK_CARDS="4", CUDA_VISIBLE_DEVICES="2"), ([2] * 4, [2] * 4))

    def test_inner_list_chooses_virtual_gpus(self) -> None:
        for inner, expected in {"3": [1], "2,3": [0, 1], "1,3": [1, 1], "1,4,0": [1], "": [], "-1": []}.items():
            with self.subTest(inner):
                self.assertEqual(self.list_gpus(inner, MOCK_CARDS="2"), ([0, 1, 0, 1], expected))

    def test_both_lists(self) -> None:
        self.assertEqual(self.list_gpus("3", MOCK_CARDS="4", CUDA_VISIBLE_DEVICES="0,2")[1], [2])


# Prints each device's UUID and bus id from CUDA, and the index and UUID that NVML gives for that UUID.
IDENTIFY = """
    from ctypes import CDLL, byref, c_int, c_void_p, create_string_buffer
    from uuid import UUID
    runtime, nvml = CDLL("libcudart.so.13"), CDLL("libnvidia-ml.so.1")
    count, found, index, handle = c_int(), c_int(), c_int(), c_void_p()
    properties, bus, text = (create_string_buffer(2048) for _ in range(3))
    runtime.cudaGetDeviceCount(byref(count))
    for device in range(count.value):
        assert runtime.cudaGetDeviceProperties(properties, device) == 0
        assert runtime.cudaDeviceGetPCIBusId(bus, 16, device) == 0
        assert runtime.cudaDeviceGetByPCIBusId(byref(found), bus) == 0 and found.value == device
        uuid = f"GPU-{UUID(bytes=properties.raw[256:272])}"
        assert nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), byref(handle)) == 0
        assert nvml.nvmlDeviceGetIndex(handle, byref(index)) == nvml.nvmlDeviceGetUUID(handle, text, 96) == 0
        assert text.value.decode() == uuid
        print(index.value, uuid, bus.value.decode())
"""

# Each argument is a device and a size in KiB. It holds what it gets while it runs the rest in a child.
ALLOCATE = """
    import subprocess, sys
    from ctypes import CDLL, byref, c_size_t, c_void_p
    runtime, memory, free, total = CDLL("libcudart.so.13"), c_void_p(), c_size_t(), c_size_t()
    for step in sys.argv[1:]:
        if step == "free":
            runtime.cudaFree(memory)
        elif step.startswith("child "):
            subprocess.run([*sys.orig_argv[:5], *step.split()[1:]], check=True)
        else:
            device, size = map(int, step.split(":"))
            runtime.cudaSetDevice(device)
            result = runtime.cudaMalloc(byref(memory), c_size_t(size << 10))
            runtime.cudaMemGetInfo(byref(free), byref(total))
            print(result, free.value >> 10, total.value >> 10)
"""


class Identities(unittest.TestCase):
    def identify(self, *command: str) -> list[list[str]]:
        result = with_gpus(*command, *python(IDENTIFY))
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        return [line.split() for line in result.stdout.splitlines()]

    def test_each_has_its_own_under_any_number(self) -> None:
        gpus = self.identify()
        self.assertEqual([gpu[0] for gpu in gpus], list("0123"))
        self.assertEqual([len(set(column)) for column in zip(*gpus, strict=True)], [4, 4, 4])
        self.assertEqual(self.identify("env", f"CUDA_VISIBLE_DEVICES=3,{gpus[1][1]}"), [gpus[3], gpus[1]])

    def test_a_program_that_is_linked_to_nvml_sees_the_same(self) -> None:
        linked = with_gpus(f"{MOCKS}/run_nvml_BoardId", MOCK_CARDS="2")
        expected = [[index, uuid, f"0000{bus}", str(int(index) % 2)] for index, uuid, bus in self.identify()]
        self.assertEqual([line.split() for line in linked.stdout.splitlines()], expected)

    def test_a_function_of_a_later_nvml_is_given_no_virtual_handle(self) -> None:
        linked = with_gpus(f"{MOCKS}/run_nvml_CardOfLaterRelease", MOCK_CARDS="2")
        self.assertEqual([line.split()[-1] for line in linked.stdout.splitlines()], list("0101"))

    def test_nvml_finds_each_by_either_form_of_its_uuid(self) -> None:
        code = """
            import struct, sys, uuid
            from ctypes import CDLL, byref, c_int, c_void_p
            nvml, handle, index = CDLL("libnvidia-ml.so.1"), c_void_p(), c_int()
            for kind, value in ((1, sys.argv[1].encode()), (2, uuid.UUID(sys.argv[2][4:]).bytes)):
                assert nvml.nvmlDeviceGetHandleByUUIDV(struct.pack("II44s", 0, kind, value), byref(handle)) == 0
                nvml.nvmlDeviceGetIndex(handle, byref(index))
                print(index.value)
        """
        self.assertEqual(with_gpus(*python(code), *(gpu[1] for gpu in self.identify()[2:])).stdout, "2\n3\n")

    def test_each_private_table_of_nvml_takes_virtual_handles(self) -> None:
        code = """
            from ctypes import CDLL, CFUNCTYPE, POINTER, byref, c_int, c_void_p
            nvml, handle = CDLL("libnvidia-ml.so.1"), c_void_p()
            tables = [POINTER(CFUNCTYPE(c_int, c_void_p))() for _ in range(2)]
            nvml.nvmlDeviceGetHandleByIndex_v2(3, byref(handle))
            for number, table in enumerate(tables):
                nvml.nvmlInternalGetExportTable(byref(table), bytes([number]))
            print([table[1](handle) for table in tables])
        """
        self.assertEqual(with_gpus(*python(code)).stdout, "[11, 21]\n")

    def test_each_pretend_host_has_its_own(self) -> None:
        result = run("-n", "2", "--hosts", "2", "--gpus", "2", "--", *python(IDENTIFY), LD_LIBRARY_PATH=MOCKS)
        columns = zip(*map(str.split, result.stdout.splitlines()), strict=True)
        self.assertEqual([len(set(column)) for column in columns], [2, 4, 4], result.stderr)

    def test_capacity_is_shared_by_the_processes_that_live(self) -> None:
        steps = ["0:60", "0:60", "1:60", "child 0:60 0:30", "0:40", "free", "0:10"]
        result = run("--gpus", "2", "--gpu-memory", "100K", "--", *python(ALLOCATE), *steps, LD_LIBRARY_PATH=MOCKS)
        expected = ["0 40", "2 40", "0 40", "2 40", "0 10", "0 0", "0 30"]
        self.assertEqual(result.stdout.splitlines(), [f"{line} 100" for line in expected], result.stderr)


class Topology(unittest.TestCase):
    """GPUs 0 and 2 are on one card, and 1 and 3 on another."""

    START = """
        from ctypes import CDLL, CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_void_p, create_string_buffer
        nvml, gpus = CDLL("libnvidia-ml.so.1"), [c_void_p() for _ in range(4)]
        for index, gpu in enumerate(gpus):
            nvml.nvmlDeviceGetHandleByIndex_v2(index, byref(gpu))
        def ask(function, *arguments):
            answer = c_int(-1)
            assert function(*arguments, byref(answer)) == 0
            return answer.value
        def indices(function, *arguments):
            count = c_int()
            assert function(*arguments, byref(count), None) == 0
            handles = (c_void_p * count.value)()
            assert function(*arguments, byref(count), handles) == 0
            return [ask(nvml.nvmlDeviceGetIndex, c_void_p(handle)) for handle in handles]
    """

    def check(self, code: str, expected: str) -> None:
        result = with_gpus(*python(textwrap.dedent(self.START) + textwrap.dedent(code)), MOCK_CARDS="2")
        self.assertEqual(result.stdout, expected, result.stderr)

    def test_pairs(self) -> None:
        code = """
            for peer in gpus[1:3]:
                statuses = [ask(nvml.nvmlDeviceGetP2PStatus, gpus[0], peer, capability) for capability in range(5)]
                print(ask(nvml.nvmlDeviceGetTopologyCommonAncestor, gpus[0], peer), statuses)
        """
        self.check(code, "30 [1, 1, 1, 1, 1]\n10 [0, 0, 5, 0, 0]\n")

    def test_lists(self) -> None:
        code = """
            print(indices(nvml.nvmlSystemGetTopologyGpuSet, 0))
            print([indices(nvml.nvmlDeviceGetTopologyNearestGpus, gpus[3], level) for level in (0, 10)])
        """
        self.check(code, "[0, 1, 2, 3]\n[[], [1]]\n")

    def test_the_matrix_of_nvidia_smi(self) -> None:
        code = """
            table, info, buses = POINTER(CFUNCTYPE(c_int, c_char_p, c_char_p, c_void_p))(), create_string_buffer(68), []
            nvml.nvmlInternalGetExportTable(byref(table), bytes.fromhex("c4fe3e6cc98f6c4ea327ee696e12f7c4"))
            for gpu in gpus:
                nvml.nvmlDeviceGetPciInfo_v3(gpu, info)
                buses.append(info.raw[36:])
            adapter = b"00000000:20:00.0"
            print([ask(table[23], buses[0], other) for other in (*buses[1:], adapter)])
        """
        self.check(code, "[2, 0, 2, 2]\n")


class Limits(unittest.TestCase):
    def test_programs_without_cuda_are_left_alone(self) -> None:
        result = with_gpus("sh", "-c", "cat /proc/self/maps")
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        self.assertIn("libtutti_virtual_gpus.so", result.stdout)
        self.assertNotIn("libcuda", result.stdout)

    def test_without_virtual_gpus_only_the_driver_is_hooked(self) -> None:
        code = """
            from ctypes import CDLL
            print([hasattr(CDLL(None), name) for name in ("tuttiDriverHooks", "tuttiVirtualGpus")])
        """
        self.assertEqual(run("--", *python(code), LD_LIBRARY_PATH=MOCKS).stdout, "[True, False]\n")
        nested = run("--", str(TUTTI), "run", "--gpus", "2", "--", "printenv", "LD_PRELOAD", LD_LIBRARY_PATH=MOCKS)
        self.assertEqual([name in nested.stdout for name in ("driver_hooks", "virtual_gpus")], [False, True])

    def test_a_nested_run_keeps_the_users_libraries(self) -> None:
        preloaded = f"libm.so.6 {LIBRARIES}/libtutti_driver_hooks.so"
        result = run("--", "printenv", "LD_PRELOAD", LD_LIBRARY_PATH=MOCKS, LD_PRELOAD=preloaded)
        self.assertEqual(result.stdout.split(":")[0], "libm.so.6")
        self.assertEqual(result.stdout.count("driver_hooks"), 1)

    def test_driver_only_program_is_told(self) -> None:
        code = """
            from ctypes import CDLL, byref, c_int
            driver, count = CDLL("libcuda.so.1"), c_int()
            print(driver.cuInit(0), driver.cuInit(0), driver.cuDeviceGetCount(byref(count)), count.value)
            print(CDLL(None).tuttiVirtualGpus())
        """
        result = with_gpus(*python(code))
        self.assertEqual(result.stdout, "0 0 0 1\n0\n")
        self.assertEqual(result.stderr.count("--gpus does not apply to this program"), 1)

    def test_static_program_is_told(self) -> None:
        result = with_gpus(os.environ["TUTTI_STATIC_PROGRAM"])
        self.assertEqual(result.returncode, 0)
        self.assertIn("--gpus does not apply: the program is linked statically", result.stderr)

    def test_no_gpu(self) -> None:
        result = with_gpus(*python(LIST_GPUS), MOCK_CARDS="0")
        self.assertEqual(result.stdout, "([], [])\n")
        self.assertIn("--gpus does not apply: CUDA finds no GPU", result.stderr)

    def test_no_driver(self) -> None:
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            self.assertIn("--gpus does not apply: there is no GPU driver", run("--gpus", "2", "--", "true").stderr)
        else:
            self.skipTest("this machine has a GPU driver")


if __name__ == "__main__":
    unittest.main()
