"""What all commands share: help, exit statuses, progress and completion."""

import os
import re
import shlex
import shutil
import subprocess
import time
import unittest
from pathlib import Path

from program import TUTTI, Case, environment, run, terminal

COMMANDS = ("doctor", "perf", "run", "status", "topo", "topo log", "topo explore", "completion")
LOG = Path(__file__).parent.parent / "topo/fixtures/two_hosts.log"


def candidates(line: str) -> list[str]:
    return [answer.split("\t")[0] for answer in run(TUTTI, "__complete", *line.split(" ")).stdout.splitlines()]


class Conventions(Case):
    def test_every_command_has_help_with_examples(self) -> None:
        self.assertEqual(set(candidates("")), {command.split()[0] for command in COMMANDS} | {"help"})
        for command in COMMANDS:
            with self.subTest(command):
                result = run(TUTTI, *command.split(), "--help")
                self.assertEqual((result.returncode, result.stderr), (0, ""))
                self.assertRegex(result.stdout, rf"(?s)\nExamples:\n.*tutti {command}")
                self.assertEqual(run(TUTTI, "help", *command.split()).stdout, result.stdout)

    def test_bad_usage_is_2_and_points_to_the_help(self) -> None:
        wrong = ["completion", "completion csh", "doctor --timeout nan", "doctor sh sh", "help nothing"]
        for words in wrong + [f"{command} --frobnicate" for command in ("", *COMMANDS)]:
            with self.subTest(words):
                result = run(TUTTI, *words.split())
                self.assertEqual((result.returncode, result.stdout), (2, ""))
                self.assertRegex(result.stderr, r"^tutti.*: .*\nSee `tutti .*--help`")
        self.assertIn("Did you mean 'doctor'?", run(TUTTI, "docter").stderr)

    def test_output_that_is_lost_is_a_failure(self) -> None:
        perf = "perf all_reduce --device host --ranks 2 -b 8 -e 8"
        for words in ("--version", "--help", "completion bash", "status", "doctor", perf, f"topo log {LOG}"):
            for output in (">/dev/full", ">&-"):
                with self.subTest(words, output=output):
                    result = run("sh", "-c", f"tutti {words} {output}")
                    self.assertNotEqual(result.returncode, 0)
                    self.assertIn("cannot write the output", result.stderr)

    def test_the_limit_on_file_size_is_an_error_and_no_signal(self) -> None:
        for words, status in {"--help >file": 1, f"topo log {LOG} -o file.json": 2}.items():
            with self.subTest(words):
                result = run("sh", "-c", f"cd {self.folder}; ulimit -f 0; tutti {words}")
                self.assertEqual(result.returncode, status)
                self.assertIn("File too large", result.stderr)

    def test_only_a_terminal_sees_a_slow_log_being_read(self) -> None:
        command, pipe = [TUTTI, "topo", "log"], subprocess.PIPE
        with terminal() as (screen, device):
            seen, unseen = (
                subprocess.Popen(command, env=environment(), stdin=pipe, stdout=pipe, stderr=errors)
                for errors in (device, pipe)
            )
            deadline = time.monotonic() + 30
            while screen.text.count("Reading: 0 MiB") < 2 and time.monotonic() < deadline:
                for reader in (seen, unseen):
                    os.write(reader.stdin.fileno(), b"step\n")
                screen.read(0.02)
            report = seen.communicate(LOG.read_bytes())[0]
            self.assertEqual(unseen.communicate(LOG.read_bytes()), (report, b""))
            os.write(device, b"$")
            self.assertRegex(screen.expect("$"), r"^(\r\x1b\[KReading: 0 MiB)+\r\x1b\[K\$$")


class Candidates(Case):
    def test_every_option_in_the_help_is_offered(self) -> None:
        for command in COMMANDS:
            with self.subTest(command):
                described = run(TUTTI, *command.split(), "--help").stdout.split("Examples:")[0]
                names = " ".join(re.findall(r"(?m)^ {2,12}((?:-[-\w]+,? *)+)", described)).replace(",", " ")
                self.assertIn("--help", names)
                self.assertEqual(candidates(command + " -"), names.split())

    def test_commands_values_and_files(self) -> None:
        for line, wanted in {
            "to": "topo",
            "--v": "--version",
            "help st": "status",
            "topo ": "log explore",
            "topo -o log ": "log explore",
            "topo log a.log ": ":files",
            "topo log --format p": "png pdf",
            "topo explore hgx-h": ":files hgx-h100",
            "perf all_": "all_reduce all_gather",
            "perf --threads --ranks 4 bro": "broadcast",
            "perf reduce --ranks ": "",
            "perf reduce -d f8": "f8e4m3 f8e5m2",
            "perf reduce -o a": "all avg",
            "perf reduce --device=h": "--device=host",
            "perf reduce --device = h": "host",
            "perf reduce --against ": ":files",
            "perf reduce --plot ": ":files",
            "status --watch --tr": "--trace",
            "status --watch --trace ": ":files",
            "completion ": "bash zsh fish",
            "doctor --json py": ":command 3",
            "run -n 4 py": ":command 4",
            "run -n 4 -- python --": ":command 5",
        }.items():
            with self.subTest(line):
                self.assertEqual(" ".join(candidates(line)), wanted)


class Shell:
    """Types into a real shell, in which `tutti` is then run as a program that prints its arguments."""

    command: tuple[str, ...]
    setup: str

    def test_tab(self) -> None:
        if not shutil.which(self.command[0]):
            self.skipTest(f"{self.command[0]} is not installed")
        self.write("a job.log")
        echo = f'[ "$1" = __complete ] && exec {shlex.quote(str(TUTTI))} "$@"\nprintf "<%s>" "$@"; echo\n'
        for name in ("tutti", "some-program"):
            self.write(f"bin/{name}", "#!/bin/sh\n" + echo).chmod(0o755)
        self.write("script", run(TUTTI, "completion", self.command[0]).stdout)
        settings = environment(HOME=self.folder, PATH=f"{self.folder}/bin:/usr/bin:/bin")
        with terminal() as (screen, device):
            command = ["setsid", "--ctty", shutil.which(self.command[0]), *self.command[1:]]
            shell = subprocess.Popen(command, env=settings, cwd=self.folder, stdin=device, stdout=device, stderr=device)
            self.addCleanup(shell.wait)
            self.addCleanup(shell.kill)
            for typed, wanted in {
                f"{self.setup}; tutti ready": "<ready>",
                "tutti pe\tall_r\t--mi\t8 --device=h\t": "<perf><all_reduce><--minbytes><8><--device=host>",
                "tutti topo l\ta\\ j\t": "<topo><log><a job.log>",
                "tutti run -n 2 -- some-p\ta\\ j\t": "<run><-n><2><--><some-program><a job.log>",
                "tutti doctor some-p\t": "<doctor><some-program>",
            }.items():
                os.write(screen.descriptor, typed.encode() + b"\n")
                screen.expect(wanted)


class Bash(Shell, Case):
    command = ("bash", "--norc", "-i")
    setup = "source ./script"


class Zsh(Shell, Case):
    command = ("zsh", "-f", "-i")
    setup = "autoload -U compinit; compinit -u -D; source ./script"


class Fish(Shell, Case):
    command = ("fish", "--no-config", "-i")
    setup = "source ./script"


if __name__ == "__main__":
    unittest.main()
