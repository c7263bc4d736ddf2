"""Correct scripts that use the less common parts of FSDP1 and FSDP2. The first argument names one.

Each assertion runs under PyTorch's FSDP first, which shows that it is true, and then under the stand-in.
"""

import contextlib
import copy
import functools
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.algorithms._comm_hooks import default_hooks
from torch.distributed.checkpoint.optimizer import load_sharded_optimizer_state_dict
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType, fully_shard, wrap
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

BF16 = torch.bfloat16
NAMES = ["0.weight", "0.bias", "2.weight", "2.bias"]


def network(*more):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8), *more).cuda()
    torch.manual_seed(1 + dist.get_rank())
    return model


def batch():
    return torch.randn(4, 8, device="cuda")


def backward(model):
    model(batch()).float().square().mean().backward()


def step(model, optimizer):
    backward(model)
    optimizer.step()
    optimizer.zero_grad()


def train(model, optimizer):
    for _ in range(30):
        step(model, optimizer)


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.05)


def linear_units(model, **options):
    return FSDP(model, auto_wrap_policy=wrap.ModuleWrapPolicy({nn.Linear}), **options)


def optimizer_state(use_orig_params):
    """Every way to restore the first step's moments. One that did nothing would change the next update."""
    model = linear_units(network(), use_orig_params=use_orig_params)
    optimizer, is_first = adam(model), dist.get_rank() == 0
    step(model, optimizer)
    full = copy.deepcopy(FSDP.optim_state_dict(model, optimizer))
    assert sorted(full["state"]) == sorted(NAMES)
    assert full["state"]["0.weight"]["exp_avg"].device.type == "cpu"
    on_first = copy.deepcopy(FSDP.full_optim_state_dict(model, optimizer))
    assert bool(on_first) == is_first
    plain = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))
    by_number = FSDP.rekey_optim_state_dict(full, fsdp.OptimStateKeyType.PARAM_ID, plain)
    assert by_number["state"][2]["exp_avg"].shape == (8, 16)
    rekeyed = FSDP.rekey_optim_state_dict(by_number, fsdp.OptimStateKeyType.PARAM_NAME, plain)
    step(model, optimizer)
    FSDP.optim_state_dict_to_load(model, optimizer, copy.deepcopy(rekeyed), load_directly=True)
    step(model, optimizer)
    scattered = FSDP.scatter_full_optim_state_dict(on_first or None, model, optim=optimizer)
    optimizer.load_state_dict(scattered)
    step(model, optimizer)
    config = fsdp.FullOptimStateDictConfig(rank0_only=True)
    with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, None, config):
        assert bool(FSDP.optim_state_dict(model, optimizer)) == is_first
        FSDP.optim_state_dict_to_load(model, optimizer, full if is_first else {}, load_directly=True)
    assert not FSDP.get_state_dict_type(model).optim_state_dict_config.rank0_only
    step(model, optimizer)
    return model, optimizer


def model_state(model, optimizer):
    saved = model.state_dict()
    assert list(saved) == NAMES
    config = fsdp.FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
    with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, config):
        devices = [each.device.type for each in model.state_dict().values()]
    assert devices == ([] if dist.get_rank() else ["cpu"] * 4)
    step(model, optimizer)
    model.load_state_dict(saved)
    with FSDP.summon_full_params(model, writeback=False), torch.no_grad():
        assert [name for name, _ in model.named_parameters()] == NAMES
        model[0].weight.zero_()
    with FSDP.summon_full_params(model), torch.no_grad():
        model[2].weight.mul_(0.5)
    with FSDP.summon_full_params(model, writeback=False, rank0_only=True, offload_to_cpu=True):
        assert dist.get_rank() or model[0].weight.device.type == "cpu"
    step(model, optimizer)


def fsdp1_state():
    model, optimizer = optimizer_state(use_orig_params=True)
    model_state(model, optimizer)
    backward(model)
    with FSDP.summon_full_params(model, writeback=False, with_grads=True):
        assert model[0].weight is optimizer.param_groups[0]["params"][0]
        model[2].weight.grad.zero_()
    with FSDP.summon_full_params(model, with_grads=True):
        model[0].weight.grad.mul_(3)
    optimizer.step()
    optimizer.zero_grad()
    train(model, optimizer)


def fsdp1_flat_state():
    model, optimizer = optimizer_state(use_orig_params=False)
    model_state(model, optimizer)
    train(model, optimizer)


def fsdp1_sharded_checkpoint(device_mesh=None):
    model = linear_units(network(), use_orig_params=True, device_mesh=device_mesh)
    optimizer = adam(model)
    step(model, optimizer)
    with FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        state = {"model": model.state_dict(), "optim": FSDP.optim_state_dict(model, optimizer)}
        assert isinstance(state["model"]["0.weight"], DTensor) == (device_mesh is not None)
        dcp.save(state, checkpoint_id="sharded")
        step(model, optimizer)
        state = {"model": model.state_dict()}
        dcp.load(state, checkpoint_id="sharded")
        model.load_state_dict(state["model"])
        if device_mesh is None:
            state = load_sharded_optimizer_state_dict(
                state["model"], "optim", dcp.FileSystemReader("sharded")
            )
        else:
            dcp.load(state := {"optim": FSDP.optim_state_dict(model, optimizer)}, checkpoint_id="sharded")
        optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, state["optim"]))
    for options in (StateDictOptions(), StateDictOptions(full_state_dict=True)):
        weights, moments = copy.deepcopy(get_state_dict(model, optimizer, options=options))
        step(model, optimizer)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments, options=options)
    train(model, optimizer)


def fsdp1_mesh_checkpoint():
    fsdp1_sharded_checkpoint(init_device_mesh("cuda", (dist.get_world_size(),)))


def dtypes_in_forward(modules):
    seen = {}
    for name, module in modules.items():
        module.register_forward_hook(lambda m, _, out, name=name: seen.update({name: m.weight.dtype}))
    return seen


def fsdp1_precision():
    model = network(nn.BatchNorm1d(8), nn.Linear(8, 8))
    model.register_buffer("scale", torch.ones(2, device="cuda"))
    seen = dtypes_in_forward({"first": model[0], "own": model[2], "norm": model[3], "last": model[4]})
    own = {model[2]: {"mixed_precision": fsdp.MixedPrecision(torch.float32, cast_forward_inputs=True)}}
    narrow = fsdp.MixedPrecision(BF16, BF16, BF16, keep_low_precision_grads=True, cast_forward_inputs=True)
    policy = wrap.CustomPolicy(lambda module: own.get(module, isinstance(module, nn.Linear)))
    os.environ["FSDP_USE_FULL_PREC_IN_EVAL"] = "1"
    model = FSDP(model, auto_wrap_policy=policy, mixed_precision=narrow, use_orig_params=True)
    assert len(FSDP.fsdp_modules(model)) == 5
    assert FSDP.fsdp_modules(model, root_only=True) == [model]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    backward(model)
    assert seen == {"first": BF16, "own": torch.float32, "norm": torch.float32, "last": BF16}
    assert {each.grad.dtype for each in model[0].parameters() if each.grad is not None} == {BF16}
    assert (model.scale.dtype, model[3].running_mean.dtype) == (BF16, torch.float32)
    optimizer.step()
    optimizer.zero_grad()
    with torch.no_grad():
        assert model.eval()(batch()).dtype == torch.float32
    train(model.train(), optimizer)


def fsdp1_offload_and_ignored():
    model = network(nn.Linear(8, 8))
    model[3].requires_grad_(False)
    policy = functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=140)
    offload = fsdp.CPUOffload(offload_params=True)
    model = FSDP(model, auto_wrap_policy=policy, cpu_offload=offload, ignored_states=[model[3]])
    assert [isinstance(each, FSDP) for each in model.module] == [True, False, False, False]
    assert {each.device.type for each in model.parameters() if each.requires_grad} == {"cpu"}
    train(model, torch.optim.Adam([each for each in model.parameters() if each.requires_grad]))


def fsdp1_hook_and_late_use():
    """The root stays gathered after its forward, so the loss can use its weight."""
    model = FSDP(network())
    state = default_hooks.DefaultState(dist.group.WORLD)
    state.gradient_postdivide_factor *= 3
    model.register_comm_hook(state, default_hooks.reduce_scatter_hook)
    optimizer = adam(model)
    for _ in range(30):
        (model(batch()) @ model[2].weight).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def fsdp1_hsdp_from_meta():
    """Only rank 0 has the weights, and activation checkpointing is applied after wrapping."""
    mesh = init_device_mesh("cuda", (2, dist.get_world_size() // 2))
    model = linear_units(
        network().to("meta") if dist.get_rank() else network(),
        device_mesh=mesh,
        sharding_strategy=fsdp.ShardingStrategy.HYBRID_SHARD,
        device_id=torch.cuda.current_device(),
        sync_module_states=True,
        param_init_fn=lambda module: module.to_empty(device="cuda", recurse=False),
    )
    assert (model.world_size, model.rank) == (mesh.size(1), mesh.get_local_rank(1))
    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, nn.Linear))
    assert list(model.state_dict()) == NAMES
    optimizer = adam(model)
    for _ in range(30):
        with model.no_sync():
            backward(model)
        step(model, optimizer)


def shard_each(model, **options):
    for module in (model[0], model[2], model):
        fully_shard(module, **options)
    return model


def fsdp2_methods():
    model = network()
    model[2].spare = nn.Parameter(torch.ones(4, device="cuda"))
    shard_each(model, offload_policy=fsdp.CPUOffloadPolicy(pin_memory=False))
    assert isinstance(model, fsdp.FSDPModule)
    assert model[0].weight.device.type == "cpu"
    model[0].set_gradient_divide_factor(5.0)
    model[0].set_force_sum_reduction_for_comms(True)
    model[0].set_modules_to_forward_prefetch([model[2]])
    optimizer = adam(model)
    model.set_requires_gradient_sync(False)
    model.set_requires_all_reduce(True)
    model.set_reshard_after_backward(False)
    backward(model)
    assert not isinstance(model[0].weight, DTensor)
    model.set_requires_gradient_sync(True)
    model.set_reshard_after_backward(True)
    if hasattr(model, "set_reduce_scatter_unused_params"):
        model.set_reduce_scatter_unused_params(True)
        backward(model)
        assert model[2].spare.grad is not None
    step(model, optimizer)
    model[0].unshard(async_op=True).wait()
    assert not isinstance(model[0].weight, DTensor)
    model[0].reshard()
    train(model, optimizer)


def fsdp2_manual_finalization():
    """With the other settings that came in torch 2.15, and those of 2.16 if it has them."""
    keep_gain = {"param_dtype_override_fn": lambda p: p.dtype if p.numel() == 5 else None}
    model = network()
    model[2].gain = nn.Parameter(torch.ones(5, device="cuda"))
    model[2].register_forward_hook(lambda layer, _, y: y * layer.gain.mean())
    model[2].register_forward_pre_hook(lambda layer, _: seen.add((layer.weight.dtype, layer.gain.dtype)))
    seen = set()
    shard_each(model, mp_policy=fsdp.MixedPrecisionPolicy(BF16, **keep_gain))
    optimizer = adam(model)
    model.set_keep_unsharded_storage(True)
    backward(model)
    model.reset_iter_state()
    assert (seen, model[0].weight.grad) == ({(BF16, torch.float32)}, None)
    if hasattr(model, "set_unshard_in_current_stream"):
        model.set_reduce_scatter_input_fn(None)
        model.get_all_gather_copy_in_stream().synchronize()
        model.set_unshard_in_current_stream(True)
    model.set_manual_backward_finalization(True)
    for _ in range(30):
        model.set_requires_gradient_sync(False)
        backward(model)
        backward(model)
        model.set_requires_gradient_sync(True)
        model.finalize_backward(async_op=True).wait()
        optimizer.step()
        optimizer.zero_grad()


def fsdp2_divides_in_bfloat16():
    model = shard_each(network(), mp_policy=fsdp.MixedPrecisionPolicy(BF16, BF16))
    model[0].set_gradient_divide_factor(8.0)
    train(model, adam(model))


def fsdp2_gradient_dtype():
    model = network()
    model[0].weight.grad_dtype = torch.float32
    shard_each(model).to(BF16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    for _ in range(30):
        model(batch().to(BF16)).float().square().mean().backward()
        assert [p.grad.dtype for p in model[0].parameters()] == [torch.float32, BF16]
        optimizer.step()
        optimizer.zero_grad()


def fsdp2_pipeline_reduction():
    """As pipeline schedules do it: no backward reduces, and FSDP2's private state does."""
    model = shard_each(network())
    optimizer = adam(model)
    for _ in range(30):
        model.set_requires_gradient_sync(False)
        backward(model)
        backward(model)
        model.set_requires_gradient_sync(True)
        root = fully_shard.state(model)
        for state in root._state_ctx.all_states:
            if state._fsdp_param_group:
                state._fsdp_param_group.post_backward()
        root._root_post_backward_final_callback()
        optimizer.step()
        optimizer.zero_grad()


def fsdp2_mesh_dims():
    mesh = init_device_mesh("cuda", (dist.get_world_size(), 1), mesh_dim_names=("dp", "tp"))
    model, everywhere = network(), [Replicate(), Replicate()]
    for module in (model[0], model[2]):
        for name, parameter in list(module.named_parameters()):
            setattr(module, name, nn.Parameter(distribute_tensor(parameter, mesh, everywhere)))
    shard_each(model, mesh=mesh, dp_mesh_dims=fsdp.DataParallelMeshDims(shard="dp"))
    optimizer, by_rank = adam(model), [torch.distributed.tensor.Shard(0), Replicate()]
    for _ in range(30):
        model(DTensor.from_local(batch(), mesh, by_rank)).to_local().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def fsdp2_stale_weights():
    """This one is wrong: it never reshards, so the optimizer's steps do not reach the forward."""
    model = fully_shard(network())
    model.set_reshard_after_backward(False)
    train(model, adam(model))


def fsdp2_caught_refusal():
    model = fully_shard(network())
    with contextlib.suppress(Exception):
        model.set_all_reduce_hook(lambda shard: shard.mul_(2))
    train(model, adam(model))


def accelerate_widens():
    """Accelerate widens a unit to float32 through its flat parameter."""
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    os.environ["ACCELERATE_USE_FSDP"] = "true"
    accelerator = Accelerator(
        mixed_precision="bf16", fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=1)
    )
    model = accelerator.prepare(network().to(BF16))
    assert {each.dtype for each in model.parameters()} == {torch.float32}
    train(model, accelerator.prepare(adam(model)))


def fabric():
    """Lightning asks each parameter whether FSDP1 has taken it."""
    from lightning.fabric import Fabric
    from lightning.fabric.strategies import FSDPStrategy

    strategy = FSDPStrategy(auto_wrap_policy={nn.Linear}, state_dict_type="full")
    launcher = Fabric(accelerator="cuda", devices=2, strategy=strategy, precision="bf16-mixed")
    launcher.launch()
    model = launcher.setup_module(network())
    optimizer = launcher.setup_optimizers(adam(model))
    for _ in range(30):
        launcher.backward(model(batch()).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        launcher.save("fabric.ckpt", {"model": model, "optimizer": optimizer})


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
