"""PyTorch's `get_state_dict` and `set_state_dict` on a `fully_shard` model, as trainers call them."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh

from fsdp_conformance import (
    ADAMW,
    Drive,
    FSDPTest,
    FullyShard,
    conforms,
    for_pytorchs_engines,
    grid,
    helper_options,
    recipe,
)
from fsdp_conformance.models import MLP, Block, Buffered, TiedLM

WAYS = ("sharded", "flat", "full", "broadcast")
WAYS_FOR_WEIGHTS = ("sharded", "full", "broadcast")


class Disguise(nn.Module):
    """Its hooks keep its own level out of the keys, so that it takes the checkpoints of its block."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.block = block
        self.register_state_dict_post_hook(
            lambda _, state, prefix, __: rename(state, f"{prefix}block.", prefix)
        )
        self.register_load_state_dict_pre_hook(
            lambda _, state, prefix, *__: rename(state, prefix, f"{prefix}block.")
        )

    def _fqn_modifiers(self) -> dict[str, str]:
        return {"up": "block", "down": "block"}

    def forward(self, x: Tensor) -> Tensor:
        return self.block(x)


def rename(state: dict[str, Any], old: str, new: str) -> None:
    moved = {new + key.removeprefix(old): state.pop(key) for key in list(state) if key.startswith(old)}
    state.update(moved)


def normalised() -> MLP:
    """Its buffers are vectors and an integer without dimensions."""
    model = MLP(depth=1)
    model.blocks.append(nn.Sequential(nn.BatchNorm1d(11, eps=0.25), Block()))
    return model


def narrowed(state: dict[str, Any]) -> dict[str, Any]:
    return {name: t.bfloat16() if t.is_floating_point() else t for name, t in state.items()}


def wrapped(wrapper: Any) -> TiedLM:
    model = TiedLM()
    model.register_buffer("unsaved", torch.ones(3), persistent=False)
    model.blocks[1] = wrapper(model.blocks[1])
    return model


BLOCK_WRAPPERS = {"checkpointed": checkpoint_wrapper, "disguised": Disguise}


def compiled(drive: Drive) -> Any:
    """Only the helpers get it, so nothing is traced."""
    return torch.compile(drive.model, backend="eager")


class Nesting(torch.optim.Optimizer):
    """Keeps dicts inside a parameter's state, and a count that is no tensor, as Shampoo does."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for parameter in self.param_groups[0]["params"]:
            blank = {"steps": 0, "sums": {"gradient": torch.zeros_like(parameter)}}
            own = self.state[parameter].setdefault("average", blank)
            own["steps"] += 1
            own["sums"]["gradient"].add_(parameter.grad)
            parameter.sub_(own["sums"]["gradient"], alpha=self.param_groups[0]["lr"] / own["steps"])


OPTIMIZERS = {"adamw": ADAMW, "nesting": recipe(Nesting)}


class TestStateHelpers(FSDPTest):
    world_size = 3

    def check_same_run(self, resumed: Drive, original: Drive) -> None:
        resumed.clock = original.clock
        original.train(1)
        resumed.train(1)
        self.compare.identical("resumed run's", resumed.state(), original.state())

    def check_keys(self, state: dict[str, Any], plain: nn.Module) -> None:
        self.assertEqual(self.exchange(sorted(state))[0], sorted(plain.state_dict()))

    @grid(wrapper=BLOCK_WRAPPERS, way=WAYS_FOR_WEIGHTS)
    @conforms("state_helpers.names")
    def test_wrappers_leave_no_trace(self, wrapper: str, way: str) -> None:
        source, target = (
            self.drive(lambda: wrapped(BLOCK_WRAPPERS[wrapper]), through=FullyShard(), variant=variant)
            for variant in range(2)
        )
        saving, loading = helper_options(way)
        self.check_keys(saved := get_model_state_dict(compiled(source), options=saving), TiedLM())
        set_model_state_dict(compiled(target), saved, options=loading)
        self.check_same_run(target, source)

    @grid(way=WAYS_FOR_WEIGHTS)
    @conforms("state_helpers.names")
    def test_missing_and_unknown_keys_under_a_wrapper(self, way: str) -> None:
        source, target = (self.start(MLP, through=FullyShard(), variant=variant) for variant in range(2))
        saving, loading = helper_options(way, strict=False)
        saved = get_model_state_dict(source.model, options=saving)
        saved = {name.replace("head.", "old_head."): entry for name, entry in saved.items()}
        due = source.state() | {name: t for name, t in target.state().items() if name.startswith("head.")}
        with target.loading(due):
            set_model_state_dict(compiled(target), saved, options=loading)
        target.train(1)

    @grid(way=WAYS_FOR_WEIGHTS)
    @conforms("state_helpers.names")
    @for_pytorchs_engines()
    def test_unknown_key_with_offload(self, way: str) -> None:
        source, target = (self.start(MLP, through=FullyShard(), variant=variant) for variant in range(2))
        saving, loading = helper_options(way, strict=False, cpu_offload=True)
        saved = get_model_state_dict(source.model, options=saving)
        saved |= {f"old_{name}": entry for name, entry in saved.items()}
        with target.loading(source.state()):
            set_model_state_dict(target.model, saved, options=loading)
        target.train(1)

    def load_into_meta(self, factory: Callable[[], Any], way: str, offload: bool = False) -> None:
        def shard(model: Any) -> nn.Module:
            state = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
            mesh = init_device_mesh(self.device.type, (self.world_size,))
            policy = self.api.CPUOffloadPolicy(False) if offload else self.api.OffloadPolicy()
            for unit in (*model.to("meta").blocks, model):
                self.api.fully_shard(unit, mesh=mesh, offload_policy=policy)
            self.check_keys(get_model_state_dict(model), factory())
            given = {} if way == "broadcast" and self.rank else state
            set_model_state_dict(model, given, options=helper_options(way, cpu_offload=offload)[1])
            return model

        self.start_wrapped(factory, shard).train(2)

    @grid([{"way": "full"}, {"way": "broadcast"}, {"way": "broadcast", "offload": True}])
    @conforms("state_helpers.meta")
    def test_full_state_into_a_meta_model(self, way: str, offload: bool = False) -> None:
        self.load_into_meta(MLP, way, offload)

    @grid(way=("full", "broadcast"))
    @conforms("state_helpers.meta")
    @for_pytorchs_engines()
    def test_buffers_into_a_meta_model(self, way: str) -> None:
        self.load_into_meta(normalised, way)

    @grid(optimizer=OPTIMIZERS, way=WAYS)
    @conforms("state_helpers.optimizer")
    def test_optimizer_resumes_under_wrappers(self, optimizer: str, way: str) -> None:
        source, target = (
            self.drive(
                lambda: wrapped(checkpoint_wrapper),
                through=FullyShard(),
                optimizer=OPTIMIZERS[optimizer],
                variant=variant,
            )
            for variant in range(2)
        )
        source.train(2)
        saving, loading = helper_options(way)
        weights, state = copy.deepcopy(
            get_state_dict(compiled(source), source.sharded.optimizer, options=saving)
        )
        set_model_state_dict(target.model, weights, options=loading)
        set_optimizer_state_dict(target.model, target.sharded.optimizer, state, options=loading)
        self.check_same_run(target, source)

    @grid(way=WAYS_FOR_WEIGHTS)
    @conforms("state_helpers.values")
    def test_state_in_another_dtype(self, way: str) -> None:
        source, target = (self.start(Buffered, through=FullyShard(), variant=variant) for variant in range(2))
        saving, loading = helper_options(way)
        with target.loading(narrowed(source.state())):
            saved = narrowed(get_model_state_dict(source.model, options=saving))
            set_model_state_dict(target.model, saved, options=loading)
        target.train(1)

    @grid(way=WAYS_FOR_WEIGHTS)
    @conforms("state_helpers.values")
    def test_one_state_is_loaded_twice(self, way: str) -> None:
        """Training must not write into the state, which a run keeps to roll back to."""
        trial = self.start(Buffered, through=FullyShard())
        saving, loading = helper_options(way)
        due, saved = trial.state(), copy.deepcopy(get_model_state_dict(trial.model, options=saving))
        for _ in range(2):
            with trial.loading(due):
                set_model_state_dict(trial.model, dict(saved), options=loading)
            trial.train(1)

    @grid(steps_before=(0, 1))
    @conforms("state_helpers.optimizer")
    def test_save_between_backward_and_step(self, steps_before: int) -> None:
        trial = self.start(MLP, through=FullyShard(), optimizer=ADAMW)
        trial.train(steps_before)
        trial.accumulate()
        get_state_dict(trial.model, trial.sharded.optimizer)
        trial.step()
        trial.train(1)

    def train_more_than_was_saved(self, way: str) -> None:
        source = self.start(MLP, through=FullyShard(), optimizer=ADAMW, frozen=("blocks.1",))
        source.train(2)
        target = self.start(MLP, through=FullyShard(), optimizer=ADAMW)
        saving, loading = helper_options(way, strict=False)
        state = copy.deepcopy(
            get_optimizer_state_dict(source.model, source.sharded.optimizer, options=saving)
        )
        set_optimizer_state_dict(target.model, target.sharded.optimizer, state, options=loading)
        for oracle, earlier in zip(target.oracles, source.oracles, strict=True):
            oracle.load_optimizer_state(earlier.optimizer_state())
        target.train(2)

    @conforms("state_helpers.optimizer")
    def test_more_is_trained_than_was_saved(self) -> None:
        self.train_more_than_was_saved("sharded")

    @grid(way=WAYS[1:])
    @conforms("state_helpers.optimizer")
    @for_pytorchs_engines()
    def test_more_is_trained_with_options(self, way: str) -> None:
        self.train_more_than_was_saved(way)
