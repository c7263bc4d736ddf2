"""How many pairs of choices the generated programs of a run have judged."""

from itertools import combinations

from fsdp_conformance.report.results import Report


def describe_pairs(report: Report) -> str:
    """Empty if no generated program ran. A pair counts as judged if any program judged it."""
    every: set[str] = set()
    judged: set[str] = set()
    hidden: set[str] = set()
    for pairs in (case.pairs for case in report.cases if case.pairs is not None):
        own = set(map(" ".join, combinations(pairs.choices, 2)))
        every |= own
        judged |= own - {*pairs.declined, *pairs.hidden}
        hidden |= set(pairs.hidden)
    if not every:
        return ""
    hidden -= judged
    triples = "; triples were run too" if report.run.strength > 2 else ""
    declined = len(every - judged - hidden)
    counts = f"{len(judged)} judged, {declined} declined, {len(hidden)} hidden by a failure"
    return f"pairs of choices: {counts}{triples}"
