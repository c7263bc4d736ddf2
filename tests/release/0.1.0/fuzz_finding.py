# Repeat with: pytest test_finding_1.py --fsdp-impl fsdp_conformance.mutants:last_rank_weighs_less --fsdp-device sim
#
# fail: gradient stem.weight differs from the oracle by 0.00236 (0.48% of its size), where rounding allows 4.03e-06, on rank 2 after 0 step(s)

from fsdp_conformance import FSDPTest, conforms
from fsdp_conformance.fuzz.clauses import CORRECT
from fsdp_conformance.models import Assembled


class TestFinding(FSDPTest):
    world_size = 3

    @conforms(CORRECT)
    def test_finding(self):
        trial = self.start(lambda: Assembled(2, (1,)), units=[])
        trial.train(1)
