"""torchtitan's SimpleFSDP, in eager mode. Each parameter is gathered whenever its attribute is read."""

from importlib import import_module, metadata
from pathlib import Path

import torch
from packaging.version import Version
from torch import nn

from fsdp_conformance.adapters.bundled.fsdp2 import FSDP2Sharded, materialize
from fsdp_conformance.adapters.interface import Adapter, Sharded
from fsdp_conformance.adapters.plan import OptimizerFactory, Placement, Plan
from fsdp_conformance.imports.user_code import import_source
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.spec.features import BEHAVIOURS, Feature

_MODULE = "torchtitan.experiments.graph_trainer.simple_fsdp"
_OLD_SOURCE = "torchtitan/experiments/simple_fsdp/simple_fsdp.py"


class SimpleFSDPAdapter(Adapter):
    libraries = ("torchtitan",)
    reduction = "sum"
    # It leaves freeing the gathered weights after forward to the compiler, so memory is not bounded here.
    features = (BEHAVIOURS - {Feature.BOUNDED_MEMORY}) | {
        Feature.FULL_GRADS,
        Feature.MIXED_PRECISION,
        Feature.REDUCE_DTYPE,
        Feature.CLIPPING,
        Feature.META_INIT,
        Feature.PARAM_GROUPS,
        Feature.LOCAL_STATE,
        Feature.HYBRID,
        Feature.SUBGROUPS,
        Feature.TENSOR_PARALLEL,
        Feature.FORWARD_METHODS,
        Feature.COMPILE,
        Feature.LOAD_STATE,
        Feature.OPTIMIZER_STATE,
        Feature.SHARDED_CHECKPOINT,
        Feature.RESHARDING,
    }

    def preload(self) -> None:
        # Until 0.2 the file needs only torch, but importing the package around it needs Triton.
        file = Path(str(metadata.distribution("torchtitan").locate_file(_OLD_SOURCE)))
        self.library = import_source(str(file)) if file.exists() else import_module(_MODULE)
        if Version(metadata.version("torchtitan")) >= Version("0.4"):
            # With an older torch it raises inside a property, which a module takes for a missing attribute.
            if Version(torch.__version__).release < (2, 14):
                raise SetupError(
                    "torchtitan 0.4 needs torch 2.14. With an older one, install torchtitan 0.2.2."
                )
            self.features -= {Feature.TENSOR_PARALLEL}  # It no longer computes on DTensors.

    def shard(self, model: nn.Module, plan: Plan, make_optimizer: OptimizerFactory) -> Sharded:
        library = self.library
        library.data_parallel(
            model,
            plan.mesh,
            mode="fully_shard" if plan.mesh.ndim == 1 else "hybrid_shard",
            mp_policy=library.MixedPrecisionPolicy(plan.precision.param, plan.precision.reduce),
        )
        if plan.placement is Placement.META:
            with library.disable_active_parametrization():
                materialize(model, plan)
        # Its parameters are DTensors like FSDP2's, and PyTorch's tools for those apply.
        return FSDP2Sharded(model, make_optimizer(model), plan)
