"""For libraries that are written for CUDA alone."""

from fsdp_conformance.adapters.interface import Adapter, RankContext
from fsdp_conformance.spec.errors import SetupError


class CudaOnlyAdapter(Adapter):
    """Runs on a GPU, or on `sim` with `torch.cuda` redirected."""

    redirect_cuda = True

    def setup(self, context: RankContext) -> None:
        if context.device.type not in ("cuda", "sim"):
            raise SetupError(
                f"{self.name} needs CUDA, and this run is on {context.device.type}. "
                "Use --fsdp-device cuda or --fsdp-device sim."
            )
