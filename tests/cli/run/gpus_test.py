"""`tutti run --gpus` on mock CUDA libraries, loaded the way Python loads them. TUTTI_MOCKS names their folder."""

import ast
import ctypes
import os
import subprocess
import unittest

from launching import python, run

MOCKS = os.environ["TUTTI_MOCKS"]

# For each device its card, through NVML before CUDA starts and then through the runtime.
LIST_GPUS = """
    import os, sys
    from ctypes import CDLL, byref, c_char_p, c_int, c_size_t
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
    runtime = CDLL("libcudart.so.13")
    cards = each(runtime.cudaGetDeviceCount, lambda index, bus: runtime.cudaDeviceGetAttribute(bus, 0, index), c_int)
    getenv = CDLL(None).getenv
    getenv.restype = c_char_p
    assert getenv(b"CUDA_VISIBLE_DEVICES") == os.environb.get(b"CUDA_VISIBLE_DEVICES")
    assert getenv(b"CUDA_MODULE_LOADING") is None
    print(([handle - 1 for handle in handles], cards))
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


class Limits(unittest.TestCase):
    def test_programs_without_cuda_are_left_alone(self) -> None:
        result = with_gpus("sh", "-c", "cat /proc/self/maps")
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        self.assertIn("libtutti_virtual_gpus.so", result.stdout)
        self.assertNotIn("libcuda", result.stdout)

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
