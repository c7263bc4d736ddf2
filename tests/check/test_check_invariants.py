"""Rules that compare the ranks' logs, on made-up logs."""

from types import SimpleNamespace

from fsdp_conformance.check.invariants import _batches
from fsdp_conformance.check.records import RankLog


def log(rank, *fingerprints):
    return RankLog(rank, [SimpleNamespace(batches=[((0, 1), each, "train.py:9")]) for each in fingerprints])


def test_equal_batches_are_found_where_one_rank_got_a_step_further():
    (finding,) = _batches([log(0, "a", "b", "c"), log(1, "a", "b")])
    assert finding.ranks == (0, 1)
    assert list(_batches([log(0, "a", "b", "c"), log(1, "a", "x")])) == []
