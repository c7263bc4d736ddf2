"""Faults with a unit that has two names."""

from launcher import reproduction
from pieces import Routed, layers, step
from torch import nn
from torch.distributed.checkpoint import state_dict as helpers
from torch.optim import AdamW
from torch_fsdp1_faults.common import wrap


@reproduction(accelerator=True)
def policy_gives_a_second_name_shards() -> str:
    model = Routed(*layers())
    model.again = nn.ModuleDict({"module": model[1]})
    shapes = {name: tuple(t.shape) for name, t in wrap(model).state_dict().items()}
    return f"one weight in a full state: {shapes['1.weight']} and {shapes['again.module.weight']}"


@reproduction(accelerator=True)
def helpers_and_a_unit_with_two_names() -> None:
    model = Routed(*layers())
    model[1] = wrap(model[1], nested=False)
    model.again = nn.ModuleDict({"module": model[1]})
    model = wrap(model, nested=False)
    step(model, optimizer := AdamW(model.parameters()))
    saving = helpers.StateDictOptions(full_state_dict=True, cpu_offload=True)
    loading = helpers.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    weights, state = helpers.get_state_dict(model, optimizer, options=saving)
    helpers.set_optimizer_state_dict(model, optimizer, state, options=loading)
    helpers.set_model_state_dict(model, weights, options=loading)
