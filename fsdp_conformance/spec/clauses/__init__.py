"""The spec. A clause's id starts with the name of its suite, and never changes once released."""

from fsdp_conformance.spec.clauses import (
    apis,
    basics,
    devices,
    distribution,
    fully_shard,
    generated,
    graphs,
    habits,
    numerics,
    releases,
    sizes,
    stacks,
    state,
    trainers,
    wrapper,
)
from fsdp_conformance.spec.versions import NEWEST

SPEC_VERSION = str(NEWEST)

CLAUSES = {
    clause.id: clause
    for chapter in (
        basics,
        numerics,
        graphs,
        habits,
        state,
        distribution,
        devices,
        sizes,
        trainers,
        stacks,
        apis,
        fully_shard,
        releases,
        wrapper,
        generated,
    )
    for clause in chapter.CLAUSES
}
