"""The spec. A clause's id starts with the name of its suite, and never changes once released."""

from fsdp_conformance.errors import SetupError, nearest
from fsdp_conformance.spec.clause import Clause
from fsdp_conformance.spec.clauses import (
    apis,
    basics,
    devices,
    distribution,
    graphs,
    numerics,
    state,
    trainers,
)

#: Raised when a clause is added or changes its meaning.
SPEC_VERSION = "1"

CLAUSES = {
    clause.id: clause
    for chapter in (basics, numerics, graphs, state, distribution, devices, trainers, apis)
    for clause in chapter.CLAUSES
}


def clause_by_id(clause_id: str) -> Clause:
    if clause_id not in CLAUSES:
        raise SetupError(f"The spec has no clause {clause_id!r}. {nearest(clause_id, CLAUSES)}")
    return CLAUSES[clause_id]
