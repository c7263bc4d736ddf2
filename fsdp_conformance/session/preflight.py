"""One tiny training step before the run, so that a faulty adapter gives one error and not hundreds."""

from fsdp_conformance.authoring.bases import FSDPTest
from fsdp_conformance.models import Stack


class AdapterCheck(FSDPTest):
    def test_adapter(self) -> None:
        drive = self.drive(Stack)
        drive.train(1)
        drive.state()
