"""`reach` sees what ranks run: in forward, in backward, and before they are killed."""

import json

import pytest
from inner_runs import InnerRun

from fsdp_conformance.cli import main

ENGINE = '''\
import time

def in_forward(x):
    """No statement."""
    if x is None:
        raise ValueError
    return x * 2

def in_backward(gradient):
    return gradient

def hang():
    while True:
        time.sleep(1)

def unused():
    return 1
'''
CASES = """
import engine
import torch

from fsdp_conformance import FSDPTest, FSDPTestMultiThread


class Test(FSDPTest):
    def test_step(self):
        y = engine.in_forward(torch.ones((), device=self.device, requires_grad=True))
        y.register_hook(engine.in_backward)
        y.backward()

    def test_hang(self):
        engine.hang()


class TestThreads(FSDPTestMultiThread):
    def test_threads(self):
        engine.in_forward(1)
"""


def test_each_statement_has_the_cases_that_ran_it(tmp_path):
    (tmp_path / "engine.py").write_text(ENGINE)
    (tmp_path / "test_own.py").write_text(CASES)
    run = InnerRun(
        tmp_path, "-m", "fsdp_conformance", "reach", "engine", "test_own.py", "--fsdp-timeout=4"
    ).finish()
    assert run.status == 0 and "engine.py unused: 17" in run.output and "5/6 = 83%" in run.output, run.output
    data = json.loads((tmp_path / "reports" / "latest" / "reach.json").read_text())
    names = [case.rpartition("test_")[2] for case in data["cases"]]
    reached = {each["line"]: [names[n] for n in each["cases"]] for each in data["files"]["engine.py"]}
    both = ["step", "threads"]
    assert reached == {5: both, 6: [], 7: both, 10: ["step"], 13: ["hang"], 14: ["hang"], 17: []}


def test_an_unknown_package_is_named(capsys):
    assert main(["reach", "no_such_engine"]) == 2
    assert "no package or path 'no_such_engine'" in capsys.readouterr().err


@pytest.mark.slow
def test_an_installed_package_is_mutated_in_memory(tmp_path):
    package, adapter = "torch.distributed.fsdp._fully_shard", ("--fsdp-impl", "torch-fsdp2")
    command = ("-m", "fsdp_conformance")
    reach = InnerRun(tmp_path, *command, "reach", package, *adapter, "-k", "test_primes_w3").finish()
    assert reach.status == 0, reach.output
    mutate = (*command, "mutants", "--package", package, *adapter)
    listed = InnerRun(tmp_path, *mutate, "--list", "--sample", "9999").finish().output.splitlines()
    fatal, harmless = (
        next(line.split()[0] for line in listed if all(word in line for word in words))
        for words in (("`foreach_reduce_scatter_copy_in(", "`pass`"), ("logger.debug",))
    )
    run = InnerRun(tmp_path, *mutate, fatal, harmless).finish()
    assert run.status == 1 and "1 caught, 1 survived" in run.output, run.output
