"""Which rank's error is reported does not depend on the order in which the ranks were heard."""

from itertools import permutations

import pytest

from fsdp_conformance import Verdict
from fsdp_conformance.judging.attempt import Attempt, Raised, RankStatus
from fsdp_conformance.judging.verdict import root_cause
from fsdp_conformance.observe.records import Notes


@pytest.mark.parametrize(
    ("collectives", "lost_a_peer", "culprit"),
    [((4, 4, 4), (), 0), ((5, 4, 4), (), 1), ((3, 4, 4), (0, 1), 2)],
)
def test_every_order_of_arrival_blames_the_same_rank(collectives, lost_a_peer, culprit):
    errors = [Raised(rank, Verdict.FAIL, "", by_transport=rank in lost_a_peer) for rank in range(3)]
    statuses = {
        rank: RankStatus(rank, True, {"world": count}, (), Notes()) for rank, count in enumerate(collectives)
    }
    blamed = {root_cause(Attempt([0, 1, 2], list(order), statuses)).rank for order in permutations(errors)}
    assert blamed == {culprit}
