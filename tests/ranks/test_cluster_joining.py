"""Who may join a run: only nodes that know its secret, that are like the first, and that answer."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from multiprocessing.connection import Connection

import pytest
import spanning_cases
import torch.distributed as dist

from fsdp_conformance.authoring.description import describe
from fsdp_conformance.ranks.cluster import link
from fsdp_conformance.ranks.cluster.agreement import check_alike
from fsdp_conformance.ranks.cluster.rendezvous import Rendezvous
from fsdp_conformance.ranks.node import NodeLost
from fsdp_conformance.ranks.runner import Runner
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.trial.settings import Settings


@pytest.fixture
def store():
    return dist.HashStore()


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as pool:
        yield pool


def node(store, index, secret, size=2):
    return Rendezvous(store, index, size, "127.0.0.1", secret)


@pytest.mark.parametrize("secret", ["", "known to all"])
def test_nodes_are_connected_in_order(store, threads, secret):
    joining = {index: threads.submit(node(store, index, secret, 3).join) for index in (2, 1)}
    address, others = node(store, 0, secret, 3).gather()
    assert address == "127.0.0.1"
    for index, other in enumerate(others, 1):
        with closing(other), closing(joining[index].result()) as first:
            other.send(index)
            assert first.receive() == index
    assert b"known to all" not in store.get("0")


@pytest.mark.parametrize("secrets", [("one", "another"), ("one", ""), ("", "one")], ids=str)
def test_a_node_with_another_secret_is_refused_on_both_sides(store, threads, secrets):
    joining = threads.submit(node(store, 1, secrets[1]).join)
    for side in (node(store, 0, secrets[0]).gather, joining.result):
        with pytest.raises(SetupError, match=r"Node 1 .* has another secret"):
            side()


def test_a_node_that_falls_silent_in_a_case_is_lost(store, threads, cpu_runner, monkeypatch):
    joining = threads.submit(node(store, 1, "").join)
    (other,) = node(store, 0, "").gather()[1]
    with closing(other), closing(joining.result()) as far_end:
        far_end.send(cpu_runner.machine)
        runner = Runner(Settings(), [other])
        assert runner.machine == cpu_runner.machine
        monkeypatch.setattr(link, "SILENCE_SECONDS", 0.5)
        with pytest.raises(NodeLost, match=r"Lost node 1 .* has not responded"):
            runner.run(describe(spanning_cases.TestVerdicts, "test_nodes"))


class Tripwire:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return self.file.touch, ()


def test_a_stranger_is_turned_away_unheard(store, threads, tmp_path):
    store.set("1", json.dumps({"address": "127.0.0.1", "host": "here"}))
    gathering = threads.submit(node(store, 0, "secret").gather)
    port = json.loads(store.get("0"))["port"]
    with Connection(socket.create_connection(("127.0.0.1", port)).detach()) as stranger:
        stranger.send(Tripwire(tmp_path / "unpickled"))
        with closing(node(store, 1, "secret").join()), closing(gathering.result()[1][0]):
            assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"device": "cuda", "device_name": "G1"}, r"the device is cpu \(cpu\) on A but cuda \(G1\) on B"),
        ({"versions": {"torch": "2.0"}}, r"torch is 2\.\d+\S+ on A but 2\.0 on B"),
        ({"suites": "/elsewhere"}, "folder is .* on A but /elsewhere on B"),
    ],
    ids=["device", "version", "path"],
)
def test_nodes_that_differ_are_refused(cpu_runner, change, words):
    machine = cpu_runner.machine
    check_alike("AB", [machine, replace(machine, scratch="/another", devices=(0, 1))])
    with pytest.raises(SetupError, match=words):
        check_alike("AB", [machine, replace(machine, **change)])
