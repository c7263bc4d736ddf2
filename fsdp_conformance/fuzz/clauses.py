"""What a drawn program is held to. The test files that the fuzzer writes import these."""

from fsdp_conformance.spec.clause import Clause, Level

_REASON = "No list of cases covers every combination."

CORRECT = Clause(
    "fuzz.correct", "Any training loop over claimed features gives the oracle's result.", _REASON
)
CORRECT_OR_REFUSED = Clause(
    "fuzz.correct-or-refused",
    "A training loop that includes something which the spec lets an engine refuse gives the oracle's result.",
    _REASON,
    Level.CORRECT_OR_REFUSED,
)
