"""Faults in what a unit takes and returns."""

from launcher import reproduction
from pieces import Caching, Derived, Position, Positioned, Unpacking, data, device
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch_fsdp1_faults.common import wrap


@reproduction(accelerator=True)
def container_loses_its_class() -> str:
    features = type("Features", (dict,), {})
    output = wrap(Unpacking(4, 4), nested=False)(data(), lambda x: x, lambda output: features(x=output))
    return f"a subclass of dict comes back as {type(output).__name__}"


@reproduction(accelerator=True)
def dataclass_with_a_derived_field() -> None:
    wrap(Unpacking(4, 4), nested=False)(data(), lambda x: x, Derived)


@reproduction(accelerator=True)
def output_in_a_plain_object() -> None:
    FSDP(Caching(), auto_wrap_policy=ModuleWrapPolicy({Unpacking}), device_id=device())(
        data()
    ).sum().backward()


@reproduction(accelerator=True)
def unit_returns_its_weight() -> None:
    FSDP(Positioned(), auto_wrap_policy=ModuleWrapPolicy({Position}), device_id=device())(data())
