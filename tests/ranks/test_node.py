from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from multiprocessing import Pipe

import pytest

from fsdp_conformance.ranks.node import Node, NodeLost

LARGE = bytes(2**23)


@pytest.mark.timeout(30)
def test_both_ends_can_send_more_than_the_connection_holds():
    ours, theirs = Pipe()
    with ThreadPoolExecutor(1) as server, theirs, closing(Node(ours, "node")) as node:
        heard = server.submit(lambda: (theirs.send(LARGE), theirs.recv(), theirs.recv()))
        node.send(LARGE)
        node.send("next")
        assert node.receive() == LARGE
        assert heard.result() == (None, LARGE, "next")


def test_what_was_sent_arrives_before_the_end():
    ours, theirs = Pipe()
    with closing(Node(ours, "node")) as node:
        node.send("last")
    assert theirs.recv() == "last"
    with pytest.raises(EOFError):
        theirs.recv()


def test_a_lost_node_shows_when_it_is_read():
    ours, theirs = Pipe()
    theirs.close()
    with closing(Node(ours, "node")) as node:
        node.send("order")
        with pytest.raises(NodeLost):
            node.receive()
