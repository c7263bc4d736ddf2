"""Faults in saving, loading and initialising."""

import copy
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from launcher import reproduction
from pieces import (
    data,
    device,
    distance,
    layers,
    step,
)
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch_fsdp1_faults.common import wrap


@reproduction()
def own_local_state_is_rejected() -> object:
    model = wrap(layers())
    with FSDP.state_dict_type(model, fsdp.StateDictType.LOCAL_STATE_DICT):
        return model.load_state_dict(model.state_dict())


@reproduction()
def state_of_a_tie_across_units() -> str:
    model = layers()
    model[2].weight = model[0].weight
    model[2] = wrap(model[2], nested=False)
    return f"a 4 by 4 weight comes out as {wrap(model, nested=False).state_dict()['0.weight'].shape}"


@reproduction()
def local_state_after_a_forward(**options: Any) -> str:
    model = wrap(layers(), nested=False, **options)
    before = model(data())
    before.sum().backward()
    with FSDP.state_dict_type(model, fsdp.StateDictType.LOCAL_STATE_DICT):
        saved = copy.deepcopy(model.state_dict())
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model(data())
        model.load_state_dict(saved)
    return distance({"output": model(data())}, {"output": before})


@reproduction()
def reading_sharded_state_takes_a_step() -> str:
    model = wrap(layers())
    optimizer = torch.optim.AdamW(model.parameters())
    get_optimizer_state_dict(model, optimizer)
    return f"step counts before any step: {[float(state['step']) for state in optimizer.state.values()]}"


@reproduction()
def meta_init_unties() -> str:
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    state = wrap(model, nested=False).state_dict()
    return f"still tied: {torch.equal(state['0.weight'], state['1.weight'])}"


@reproduction(accelerator=True)
def saving_in_the_background() -> None:
    dcp.async_save(get_model_state_dict(wrap(layers())), checkpoint_id="saved").result()


@reproduction(accelerator=True)
def plain_number_in_optimizer_state() -> None:
    model = wrap(layers())
    step(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5))
    for state in optimizer.state.values():
        state["count"] = 1
    config = fsdp.FullOptimStateDictConfig(rank0_only=True)
    FSDP.set_state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, optim_state_dict_config=config)
    FSDP.optim_state_dict_to_load(model, optimizer, FSDP.optim_state_dict(model, optimizer))


@reproduction(accelerator=True)
def loading_an_empty_shard_needs_cuda() -> None:
    state = get_model_state_dict(wrap(nn.Linear(4, 1, device=device())))
    dcp.save(state, checkpoint_id="saved")
    dcp.load(state, checkpoint_id="saved")


@reproduction()
def empty_shard_is_taken_for_an_old_checkpoint() -> None:
    model = wrap(nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    step(model, optimizer)
    state = {"model": get_model_state_dict(model), "optimizer": get_optimizer_state_dict(model, optimizer)}
    dcp.save(state, checkpoint_id="saved")
    dcp.load(state, checkpoint_id="saved")


class Counted(nn.Linear):
    def get_extra_state(self) -> int:
        return 1

    def set_extra_state(self, state: int) -> None:
        pass


@reproduction()
def helpers_and_extra_state() -> object:
    return get_model_state_dict(wrap(nn.Sequential(Counted(4, 4))))


def flat(model: nn.Module) -> Any:
    return FSDP(model, device_id=device(), use_orig_params=False)


@reproduction()
def helpers_keep_the_checkpoint_prefix() -> None:
    model = flat(nn.Sequential(checkpoint_wrapper(layers())))
    step(model, optimizer := torch.optim.AdamW(model.parameters()))
    set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(model, optimizer))


@reproduction()
def helpers_lose_a_tied_name() -> object:
    plain = layers()
    plain[2].weight = plain[0].weight
    saved = copy.deepcopy(plain.state_dict()) if torch.distributed.get_rank() == 0 else {}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    return set_model_state_dict(flat(plain), saved, options=options)


@reproduction(accelerator=True)
def loading_from_the_first_rank_without_sharding() -> str:
    model = wrap(layers(), sharding_strategy=fsdp.ShardingStrategy.NO_SHARD)
    step(model, optimizer := torch.optim.AdamW(model.parameters()))
    config = fsdp.FullOptimStateDictConfig(offload_to_cpu=True, rank0_only=True)
    FSDP.set_state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, optim_state_dict_config=config)
    places = [{state["exp_avg"].device.type for state in optimizer.state.values()}]
    saved = FSDP.optim_state_dict(model, optimizer)
    places.append({state["exp_avg"].device.type for state in optimizer.state.values()})
    FSDP.optim_state_dict_to_load(model, optimizer, saved)
    places.append({state["exp_avg"].device.type for state in optimizer.state.values()})
    return f"the optimizer's own state at first, after saving, and after converting for a load: {places}"
