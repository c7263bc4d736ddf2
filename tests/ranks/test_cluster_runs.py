"""Runs under two `torchrun` agents: on loopback, and in two network namespaces."""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from inner_runs import InnerRun, wait_until

CASES = Path(__file__).with_name("spanning_cases.py")
RUN = ("-m", "fsdp_conformance", "run", "--fsdp-device=cpu", "--fsdp-report=out")
VERDICTS = (
    f"{CASES}::TestVerdicts",
    f"{CASES}::TestThreads",
    "suites/test_uneven.py",
    "-k",
    "TestVerdicts or TestThreads or one_row",
)
LOSS = (f"{CASES}::TestLosingANode", "--fsdp-timeout=600")
#: Far below the 600 seconds of waiting out a timeout.
PROMPTLY = 120


@dataclass
class Network:
    addresses: tuple[str, str] = ("127.0.0.1", "127.0.0.1")
    #: What runs a command on each node.
    prefixes: tuple[tuple[str, ...], ...] = ((), ())


LOOPBACK = Network()


@pytest.fixture
def launch(tmp_path):
    """Starts both agents. With `ranked`, by torchrun's static rendezvous, so that the first is node 0."""

    def launch(arguments, network=LOOPBACK, *, ranked=False, options=(), environments=({}, {})):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            endpoint = f"--rdzv-endpoint={network.addresses[0]}:{probe.getsockname()[1]}"
        runs = []
        for index, name in enumerate("ab"):
            dynamic = ("--rdzv-backend=c10d", "--rdzv-id=test", f"--rdzv-conf=is_host={1 - index}")
            agent = ["-m", "torch.distributed.run", "--nnodes=2", endpoint, *options]
            agent += [
                f"--local-addr={network.addresses[index]}",
                *([f"--node-rank={index}"] if ranked else dynamic),
            ]
            environment = {"NODE": name, **environments[index]}
            runs.append(
                InnerRun(
                    tmp_path / name, *agent, *RUN, *arguments, prefix=network.prefixes[index], **environment
                )
            )
            stack.callback(runs[-1].kill)
        return runs

    with ExitStack() as stack:
        yield launch


@pytest.fixture(scope="module")
def one_node(tmp_path_factory):
    outcome = InnerRun(tmp_path_factory.mktemp("one_node"), *RUN, *VERDICTS, NODE="only").finish()
    assert sorted(outcome.verdicts.values()) == ["crash", "fail", *["pass"] * 7, "timeout"], outcome.output
    return outcome


@pytest.fixture
def namespaces():
    """Two new network namespaces, joined to each other by a cable and to nothing else."""
    names = [f"fsdp-conformance-{os.getpid()}-{index}" for index in (0, 1)]
    addresses = ("192.0.2.1", "192.0.2.2")
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("needs iproute2 and the right to make network namespaces")
    with ExitStack() as stack:
        stack.callback(ip, f"netns delete {names[0]}")
        ip(f"netns add {names[1]}")
        stack.callback(ip, f"netns delete {names[1]}")
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for name, address in zip(names, addresses, strict=True):
            for command in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-netns {name} {command}")
        yield Network(addresses, tuple(("ip", "netns", "exec", name) for name in names))


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def leaves_nothing(run):
    ended = wait_until(lambda: not run.processes(), PROMPTLY)
    return ended and not list(run.folder.glob("tmp/fsdp-conformance-*"))


def check_same_verdicts(runs, one_node):
    outcomes = [run.finish() for run in runs]
    reporters = [outcome for outcome in outcomes if (outcome.folder / "out").exists()]
    assert len(reporters) == 1, [outcome.output for outcome in outcomes]
    assert reporters[0].verdicts == one_node.verdicts
    assert (reporters[0].report["run"]["nodes"], reporters[0].report["run"]["interrupted"]) == (2, "")
    specs = reporters[0].cases["TestVerdicts::test_nodes"]["ranks"]
    assert {rank["output"].splitlines()[-1] for rank in specs} == {"a", "b"}
    assert [outcome.status for outcome in outcomes] == [1, 1]
    assert all(map(leaves_nothing, runs))


def check_loss(runs, blow, cause):
    runs[0].await_file("waiting")
    started = time.monotonic()
    blow()
    outcome = runs[0].finish()
    assert time.monotonic() - started < PROMPTLY
    assert outcome.status != 0
    assert list(outcome.verdicts.values()) == ["pass", "error"]
    assert outcome.report["run"]["interrupted"].startswith("Lost node 1")
    assert cause in outcome.report["run"]["interrupted"]
    assert "Lost node 1" in outcome.output
    assert leaves_nothing(runs[0])


def test_two_nodes_give_the_verdicts_of_one(launch, one_node):
    check_same_verdicts(launch(VERDICTS, options=["--nproc-per-node=2"]), one_node)


def test_a_killed_node_ends_the_run(launch):
    runs = launch(LOSS, ranked=True)
    check_loss(runs, runs[1].process.kill, "the connection to it broke")
    assert leaves_nothing(runs[1])


@pytest.mark.slow
def test_a_frozen_node_ends_the_run(launch):
    runs = launch(LOSS, ranked=True)

    def freeze():
        for process in psutil.Process(runs[1].process.pid).children(recursive=True):
            process.send_signal(signal.SIGSTOP)

    check_loss(runs, freeze, "has not responded")


@pytest.mark.slow
def test_losing_the_first_node_ends_the_others(launch):
    runs = launch(LOSS, ranked=True)
    runs[0].await_file("waiting")
    runs[0].kill()
    outcome = runs[1].finish()
    assert outcome.status != 0
    assert "Lost node 0" in outcome.output
    assert leaves_nothing(runs[1])


@pytest.mark.slow
def test_nodes_that_differ_are_refused(launch, tmp_path):
    adapter = tmp_path / "by_node.py"
    adapter.write_text(
        "import os\nfrom fsdp_conformance import FSDP2Adapter\n"
        "class ByNode(FSDP2Adapter):\n    def versions(self): return {'engine': os.environ['NODE']}"
    )
    first, second = (run.finish() for run in launch((*LOSS, f"--fsdp-impl={adapter}"), ranked=True))
    assert "The nodes differ: engine is a on node 0 but b on node 1" in first.output
    assert (first.status, second.status) == (1, 1)


@pytest.mark.slow
def test_two_network_namespaces_give_the_verdicts_of_one_node(namespaces, launch, one_node):
    secret = {"FSDP_CONFORMANCE_SECRET": "the same on both"}
    check_same_verdicts(launch(VERDICTS, namespaces, environments=(secret, secret)), one_node)


@pytest.mark.slow
def test_a_cut_cable_ends_the_run_on_both_sides(namespaces, launch):
    runs = launch(LOSS, namespaces, ranked=True)
    check_loss(runs, lambda: ip(f"-netns {namespaces.prefixes[1][-1]} link set cable down"), "Lost node 1")
    assert runs[1].finish().status != 0
    assert "Lost node 0" in runs[1].output
    assert leaves_nothing(runs[1])
