"""The adapters that can be named without a path. Imports none of them."""

from dataclasses import dataclass
from importlib import metadata

ENTRY_POINT_GROUP = "fsdp_conformance.adapters"


@dataclass(frozen=True)
class Bundled:
    #: `module:class`, within `bundled/`.
    home: str
    #: The distributions that it needs beyond torch, separated by spaces, and the extra that brings them.
    libraries: str = ""
    extra: str = ""
    #: In place of an extra, where pip finds a library that no index has.
    source: str = ""

    @property
    def target(self) -> str:
        return f"{__package__}.bundled.{self.home}"

    @property
    def missing(self) -> list[str]:
        return [name for name in self.libraries.split() if not any(metadata.distributions(name=name))]

    @property
    def install(self) -> str:
        """Names the torch that is installed, so that pip cannot replace it."""
        torch = metadata.version("torch").partition("+")[0]
        wanted = self.source or f"fsdp-conformance[{self.extra}]"
        return f"pip install '{wanted}' torch=={torch}"


BUNDLED = {
    "reference": Bundled("reference:ReferenceAdapter"),
    "minimal": Bundled("minimal:MinimalAdapter"),
    "torch-fsdp2": Bundled("fsdp2:TorchFSDP2Adapter"),
    "torch-fsdp1": Bundled("fsdp1:TorchFSDP1Adapter"),
    "torch-fsdp1-flat": Bundled("fsdp1:FlatFSDP1Adapter"),
    "deepspeed-zero3": Bundled("deepspeed_zero3:DeepSpeedAdapter", "deepspeed", "deepspeed-zero3"),
    "fairscale": Bundled("fairscale_fsdp:FairScaleAdapter", "fairscale", "fairscale"),
    "megatron-fsdp": Bundled("megatron:MegatronAdapter", "megatron-fsdp", "megatron-fsdp"),
    "megatron-fsdp-optimizer": Bundled("megatron:MegatronOptimizerAdapter", "megatron-fsdp", "megatron-fsdp"),
    "megatron-fsdp-experimental": Bundled(
        "megatron:MegatronExperimentalAdapter", "megatron-fsdp", "megatron-fsdp"
    ),
    "simple-fsdp": Bundled("simple_fsdp:SimpleFSDPAdapter", "torchtitan", "simple-fsdp"),
    "ya-fsdp": Bundled(
        "ya_fsdp:YaFSDPAdapter", "ya-fsdp", source="git+https://github.com/yandex/YaFSDP@669fc36"
    ),
    "accelerate-fsdp2": Bundled("hugging_face.accelerate:AccelerateFSDP2", "accelerate", "accelerate-fsdp2"),
    "accelerate-fsdp1": Bundled("hugging_face.accelerate:AccelerateFSDP1", "accelerate", "accelerate-fsdp1"),
    "transformers-trainer": Bundled(
        "hugging_face.trainer:TrainerAdapter", "transformers accelerate greenlet", "transformers-trainer"
    ),
    "transformers-fsdp2": Bundled(
        "hugging_face.distributed_config:DistributedConfigAdapter", "transformers", "transformers-fsdp2"
    ),
    "lightning-fsdp": Bundled("lightning.fsdp:LightningFSDPAdapter", "lightning", "lightning-fsdp"),
    "lightning-fsdp2": Bundled(
        "lightning.model_parallel:ModelParallelAdapter", "lightning", "lightning-fsdp"
    ),
}


def known_adapters() -> dict[str, str]:
    """Name -> import target, of bundled and installed adapters."""
    installed = {point.name: point.value for point in metadata.entry_points(group=ENTRY_POINT_GROUP)}
    return installed | {name: bundled.target for name, bundled in BUNDLED.items()}
