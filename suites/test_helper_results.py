"""What PyTorch's state-dict helpers return, and what they leave of their arguments."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.checkpoint.state_dict import StateDictOptions
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import keystr, tree_flatten_with_path

from fsdp_conformance import (
    ADAMW,
    Drive,
    FSDPTest,
    FullyShard,
    Mismatch,
    Trial,
    conforms,
    for_pytorchs_engines,
    grid,
    helper_options,
    recipe,
)
from fsdp_conformance.models import MLP, Block, Buffered, Stack, TiedLM

WAYS = ("sharded", "full", "broadcast")
#: These move a weight, or their own state, even when the rate and the gradient are zero.
OPTIMIZERS = {
    "decay": recipe(torch.optim.SGD, lr=0.1, momentum=0.5, weight_decay=0.25),
    "asgd": recipe(torch.optim.ASGD, lambd=0.25),
    "adadelta": recipe(torch.optim.Adadelta, weight_decay=0.25),
}


def replicated(model: nn.Module) -> nn.Module:
    """As DDP holds a model whose parameters it ignores, but without communicating."""
    wrapper = DistributedDataParallel.__new__(DistributedDataParallel)
    nn.Module.__init__(wrapper)
    wrapper.module = model
    return wrapper


def compiled(model: nn.Module) -> Any:
    return torch.compile(model, backend="eager")


WRAPPERS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "plain": lambda model: model,
    "compiled": compiled,
    "replicated": replicated,
    "both": lambda model: compiled(replicated(model)),
}


def outline(state: Any) -> dict[str, Any]:
    """Each leaf by its path: for a tensor, all but its values."""
    return {
        keystr(path): (type(leaf), leaf.shape, leaf.dtype, leaf.device) if isinstance(leaf, Tensor) else leaf
        for path, leaf in tree_flatten_with_path(state)[0]
    }


class TestHelperResults(FSDPTest):
    def pair(self) -> tuple[Trial, Trial]:
        source, target = (
            self.start(Buffered, through=FullyShard(), optimizer=ADAMW, variant=n) for n in range(2)
        )
        source.train(1)
        return source, target

    def check_unchanged(self, state: Any, before: dict[str, Any]) -> None:
        now = outline(state)
        changed = sorted(path for path in now.keys() | before.keys() if now.get(path) != before.get(path))
        if first_ranks := self.exchange(changed)[0]:
            raise Mismatch(f"the load has changed the given state, first at {first_ranks[0]}")

    @grid(wrapper=list(WRAPPERS)[2:], way=WAYS)
    @conforms("helper_results.returned")
    @for_pytorchs_engines()
    def test_under_ddp(self, wrapper: str, way: str) -> None:
        (source, target), wrap = self.pair(), WRAPPERS[wrapper]
        saving, loading = helper_options(way)
        weights, state = helpers.get_state_dict(wrap(source.model), source.sharded.optimizer, options=saving)
        found = self.exchange([set(weights), set(state.get("state", ()))])[0]
        self.assertEqual(found, [set(source.origin), source.parameter_names])
        with target.loading(source.state()):
            helpers.set_model_state_dict(wrap(target.model), weights, options=loading)
        target.train(1)

    @grid(full=(False, True), to_cpu=(False, True))
    @conforms("helper_results.returned")
    def test_kinds_of_tensors(self, full: bool, to_cpu: bool) -> None:
        trial, options = self.pair()[0], StateDictOptions(full_state_dict=full, cpu_offload=to_cpu)
        saved: Any = helpers.get_state_dict(trial.model, trial.sharded.optimizer, options=options)
        weights, state = saved
        tensors = [t for name, t in weights.items() if name in trial.parameter_names]
        tensors += [entries["exp_avg"] for entries in state.get("state", {}).values()]
        due = {(Tensor if full else DTensor, "cpu" if to_cpu else self.device.type, False)}
        found = {(type(t), t.device.type, t.requires_grad) for t in tensors}
        self.assertEqual(found, set() if full and to_cpu and self.rank else due)

    @grid(way=WAYS)
    @conforms("helper_results.returned")
    @for_pytorchs_engines()
    def test_missing_and_unexpected_keys(self, way: str) -> None:
        source, target = self.pair()
        saving, loading = helper_options(way, strict=False)
        saved = helpers.get_model_state_dict(source.model, options=saving)
        saved = {name.replace("head.bias", "old.bias"): entry for name, entry in saved.items()}
        result = helpers.set_model_state_dict(target.model, saved, options=loading)
        found = self.exchange([result.missing_keys, result.unexpected_keys])[0]
        self.assertEqual(found, [["head.bias"], ["old.bias"]])

    @grid(wrapper=list(WRAPPERS)[:2], way=WAYS)
    @conforms("helper_results.arguments")
    @for_pytorchs_engines()
    def test_given_weights(self, wrapper: str, way: str) -> None:
        source, target = self.pair()
        saving, loading = helper_options(way)
        before = outline(saved := helpers.get_model_state_dict(source.model, options=saving))
        helpers.set_model_state_dict(WRAPPERS[wrapper](target.model), saved, options=loading)
        self.check_unchanged(saved, before)

    @grid(way=WAYS)
    @conforms("helper_results.arguments")
    @for_pytorchs_engines()
    def test_given_optimizer_state(self, way: str) -> None:
        source, target = self.pair()
        saving, loading = helper_options(way)
        saved = helpers.get_optimizer_state_dict(source.model, source.sharded.optimizer, options=saving)
        before = outline(saved)
        helpers.set_optimizer_state_dict(target.model, target.sharded.optimizer, saved, options=loading)
        self.check_unchanged(saved, before)

    @grid(optimizer=OPTIMIZERS)
    @conforms("helper_results.arguments")
    @for_pytorchs_engines()
    def test_loading_a_new_optimizer_moves_no_weight(self, optimizer: str) -> None:
        source, target = (
            self.drive(Buffered, through=FullyShard(), optimizer=OPTIMIZERS[optimizer]) for _ in range(2)
        )
        source.train(1)
        before = target.state()
        state = copy.deepcopy(helpers.get_optimizer_state_dict(source.model, source.sharded.optimizer))
        helpers.set_optimizer_state_dict(target.model, target.sharded.optimizer, state)
        self.compare.identical("weight", target.state(), before)
        self.assertEqual([name for name, p in target.model.named_parameters() if p.grad is not None], [])

    @grid(keep_prefixes=(False, True))
    @conforms("helper_results.returned")
    @for_pytorchs_engines()
    def test_one_submodule(self, keep_prefixes: bool) -> None:
        trial = self.start(partial(MLP, depth=11), through=FullyShard())
        options = StateDictOptions(keep_submodule_prefixes=keep_prefixes)
        found = helpers.get_model_state_dict(trial.model, submodules={trial.model.blocks[1]}, options=options)
        self.assertEqual(list(found), list(Block().state_dict(prefix="blocks.1." if keep_prefixes else "")))

    @grid(way=WAYS[1:], model=("partly", "frozen", "tied", "uneven"), world_size=(3,))
    @conforms("state_helpers.meta")
    @for_pytorchs_engines()
    def test_full_state_into_a_meta_model(self, way: str, model: str) -> None:
        """Fine-tuning has its base on the meta device and frozen, and its adapters on the real one."""
        factory: Any = {"tied": TiedLM, "uneven": partial(Stack, (3, 1, 2))}.get(model, MLP)

        def shard(plain: Any) -> nn.Module:
            given = {name: t.to("cpu", copy=True) for name, t in plain.state_dict().items()}
            (plain.blocks if model == "partly" else plain).to("meta")
            if model == "tied":
                plain.embedding.weight = plain.head.weight
            for unit in (*getattr(plain, "blocks", ()), plain):
                self.api.fully_shard(unit)
            given = {} if way == "broadcast" and self.rank else given
            helpers.set_model_state_dict(plain, given, options=helper_options(way)[1])
            return plain

        self.start_wrapped(factory, shard, frozen=("blocks.1",) if model == "frozen" else ()).train(2)

    @grid(moment=("new", "evaluated", "with_gradients"))
    @conforms("helper_results.returned")
    @for_pytorchs_engines()
    def test_template_has_every_state(self, moment: str) -> None:
        """A distributed checkpoint fills the keys of this result, and silently leaves out all others."""
        drive = self.drive(MLP, through=FullyShard(), optimizer=ADAMW)
        {"new": id, "evaluated": Drive.evaluate, "with_gradients": Drive.accumulate}[moment](drive)  # type: ignore[operator]
        template: Any = helpers.get_optimizer_state_dict(drive.model, drive.sharded.optimizer)
        self.assertEqual(len(template["state"]), len(drive.parameter_names), "parameters with a state")
