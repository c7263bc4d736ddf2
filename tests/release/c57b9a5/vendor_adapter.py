"""An adapter for fsdp-conformance. It runs as it is, over PyTorch's FSDP2; edit the lines marked CHANGE."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard  # CHANGE: import your implementation
from torch.distributed.tensor import DTensor

from fsdp_conformance import BEHAVIOURS, Adapter, Feature, OptimizerFactory, Plan, Sharded


class VendorAdapter(Adapter):
    libraries = ("torch",)  # CHANGE: your distribution's name, so that reports record its version
    reduction = "mean"  # CHANGE to "sum" if your implementation adds the ranks' gradients
    # CHANGE: claim one feature at a time. The cases of any other are `unsupported`.
    features = BEHAVIOURS | {Feature.NO_RESHARD}

    def shard(self, model: nn.Module, plan: Plan, make_optimizer: OptimizerFactory) -> Sharded:
        # CHANGE: shard the model. The units are its submodules, innermost first.
        for unit in (*plan.units, model):
            fully_shard(unit, mesh=plan.mesh, reshard_after_forward=plan.reshard_after_forward)
        # If you wrap the model, pass the wrapper in both places.
        return VendorSharded(model, make_optimizer(model), plan)


class VendorSharded(Sharded):
    """Override `backward` and `step` if they are not `loss.backward()` and `optimizer.step()`."""

    def full_state(self) -> Mapping[str, Tensor]:
        # CHANGE: whole tensors, under the names that the unwrapped model gives them.
        return {
            name: tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            for name, tensor in self.module.state_dict().items()
        }
