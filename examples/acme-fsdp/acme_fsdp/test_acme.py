"""A promise that only this library makes. It runs with the suites, and shows in the same report."""

import acme_fsdp
from fsdp_conformance import Clause, FSDPTest, conforms, grid
from fsdp_conformance.models import MLP

LOCAL_NUMEL = Clause(
    "acme.local-numel",
    "The ranks' `local_numel` add up to the size of the model.",
    "Users plan their jobs by it.",
)


class TestAcme(FSDPTest):
    @grid(world_size=(2, 3))
    @conforms(LOCAL_NUMEL)
    def test_local_numel(self) -> None:
        model = MLP().to(self.device)
        whole = sum(parameter.numel() for parameter in model.parameters())
        acme_fsdp.fully_shard(model)
        self.assertEqual(sum(self.exchange(acme_fsdp.local_numel(model))), whole)
