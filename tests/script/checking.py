"""Runs `check` in forks of one process that has imported torch, which saves seconds for each test."""

import json
import multiprocessing
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

SCRIPT = Path(__file__).with_name("training.py")
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch._dynamo", "torch.distributed.checkpoint.state_dict"])


@dataclass
class Checked:
    code: int
    output: str
    folder: Path

    @property
    def report(self):
        return json.loads((self.folder / "reports/check/report.json").read_text())

    def with_verdict(self, verdict):
        cases = self.report["cases"]
        return {
            case["id"].partition("::")[2]: case["message"] for case in cases if case["verdict"] == verdict
        }


def _main(folder, arguments):
    os.chdir(folder)
    # A command's process has neither of these.
    multiprocessing.set_start_method(None, force=True)
    multiprocessing.current_process()._config.pop("tempdir", None)
    with open("output.txt", "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    from fsdp_conformance.cli import main

    sys.argv = ["fsdp-conformance", "check", *arguments]
    sys.exit(main(sys.argv[1:]))


def check(folder, words="", options="", target="training.py"):
    shutil.copy(SCRIPT, folder)
    process = _CONTEXT.Process(
        target=_main, args=(folder, [*options.split(), *target.split(), *words.split()])
    )
    process.start()
    process.join()
    return Checked(process.exitcode, (folder / "output.txt").read_text(), folder)
