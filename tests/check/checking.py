"""Runs `check` in forks of one process that has imported torch, which saves seconds for each test."""

import json
import multiprocessing
import os
import shlex
import shutil
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import machines

SCRIPT = Path(__file__).with_name("training.py")
#: For tests that are not about the shadow.
QUICK = "--waive gradients --waive clipping --waive updates --waive races"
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

    @property
    def facts(self):
        return self.report["run"]["checked"]

    @property
    def unchecked(self):
        """The rules that apply to the script, and were not checked."""
        applicable = {
            case["id"].partition("::")[2] for case in self.report["cases"] if not case["is_inapplicable"]
        }
        return {rule: why for rule, why in self.with_verdict("not-run").items() if rule in applicable}

    def with_verdict(self, verdict):
        cases = self.report["cases"]
        return {
            case["id"].partition("::")[2]: case["message"] for case in cases if case["verdict"] == verdict
        }


def only_finding(checked):
    assert checked.code == 1, checked.output
    ((rule, message),) = checked.with_verdict("fail").items()
    return rule, message


def _main(folder, arguments, forbidden):
    machines.forbid(*forbidden)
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


def check(folder, words="", options="", target="training.py", forbidden=()):
    shutil.copy(SCRIPT, folder)
    process = _CONTEXT.Process(
        target=_main, args=(folder, shlex.split(f"{options} {target} {words}"), forbidden)
    )
    process.start()
    process.join()
    return Checked(process.exitcode, (folder / "output.txt").read_text(), folder)


_START = """\
import collections, os, time
import numpy, torch, torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, fully_shard

dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
rank = dist.get_rank()
data = torch.Generator().manual_seed(rank + 1)
def batch(rows=4): return torch.randn(rows, 6, generator=data).cuda()
def network(outputs=6): return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, outputs)).cuda()
def loss(): return model(batch()).square().mean()
def train(steps):
    for _ in range(steps):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()
"""
FSDP2 = (
    "torch.manual_seed(0); model = fully_shard(network()); optimizer = torch.optim.AdamW(model.parameters())"
)
FSDP1 = FSDP2.replace("fully_shard(network())", "FSDP(network(), use_orig_params=True)")


def write_script(folder, *parts):
    """A small script of these parts, after the usual imports and a few functions."""
    (folder / "small.py").write_text("\n".join([_START, *map(textwrap.dedent, parts), ""]))


def check_script(folder, *parts, options="", **more):
    write_script(folder, *parts)
    return check(folder, options=options, target="small.py", **more)
