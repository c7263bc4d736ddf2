"""FSDP1's state-dict types, and its functions on optimizer state."""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

from fsdp_conformance import (
    ADAMW,
    MOMENTUM_SGD,
    Checkpoint,
    Format,
    FSDPTest,
    PerRank,
    Trial,
    Wrapper,
    conforms,
    grid,
    needs_devices,
    recipe,
    state_type,
)
from fsdp_conformance.models import MLP, Block, Buffered, Spiked, TiedLM

TYPES = ("FULL_STATE_DICT", "SHARDED_STATE_DICT", "LOCAL_STATE_DICT")
OPTIMIZERS = {
    "foreach": recipe(torch.optim.AdamW, lr=0.02, eps=0.25, foreach=True),
    "fused": recipe(torch.optim.AdamW, lr=0.02, eps=0.25, fused=True),
}
Call = Callable[..., Any]
#: name -> the state-dict type, and how to save and to load, given the FSDP1 class, model and optimizer
PAIRS: dict[str, tuple[str, Call, Call]] = {
    "full": (
        TYPES[0],
        lambda f, m, o: f.optim_state_dict(m, o),
        lambda f, m, o, s: o.load_state_dict(f.optim_state_dict_to_load(m, o, s)),
    ),
    "sharded": (
        TYPES[1],
        lambda f, m, o: f.optim_state_dict(m, o, o.state_dict()),
        lambda f, m, o, s: f.optim_state_dict_to_load(m, o, s, load_directly=True),
    ),
    "shard_full": (
        TYPES[0],
        lambda f, m, o: f.full_optim_state_dict(m, o, rank0_only=False),
        lambda f, m, o, s: o.load_state_dict(f.shard_full_optim_state_dict(s, m, optim=o)),
    ),
    "scatter_full": (
        TYPES[0],
        lambda f, m, o: f.full_optim_state_dict(m, o) or None,
        lambda f, m, o, s: o.load_state_dict(
            f.scatter_full_optim_state_dict(s, m, optim_input=list(m.parameters()))
        ),
    ),
    "flatten_sharded": (
        TYPES[1],
        lambda f, m, o: f.sharded_optim_state_dict(m, o),
        lambda f, m, o, s: o.load_state_dict(f.flatten_sharded_optim_state_dict(s, m, o)),
    ),
}
PAIRS["flatten_under_the_full_type"] = (TYPES[0], *PAIRS["flatten_sharded"][1:])


class Counting(torch.optim.Optimizer):
    """Its state has a tensor like the parameter, a tensor with no dimension, and a plain number."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 2.0**-5})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                state["total"] = state.get("total", 0) + p.grad
                state["step"] = state.get("step", torch.zeros(())) + 1
                state["calls"] = state.get("calls", 0) + 1
                p.sub_(state["total"], alpha=group["lr"] / 2 ** (state["calls"] + int(state["step"])))


class Aliased(MLP):
    """The root's `stem` has a second name."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = self.stem


class Namesake(MLP):
    """Its head's name is that of the wrapper's own attribute."""

    def __init__(self) -> None:
        super().__init__()
        self.head: Any = nn.Sequential(OrderedDict(module=self.head))


def in_two_groups(model: Any) -> list[dict[str, Any]]:
    first = list(model.blocks[2].parameters())
    return [
        {"params": first, "lr": 2.0**-4},
        {"params": [p for p in model.parameters() if p not in set(first)]},
    ]


def pieces(value: Any) -> list[Tensor]:
    """What this rank holds of a DTensor, a ShardedTensor or a plain tensor."""
    if hasattr(value, "local_shards"):
        return [shard.tensor for shard in value.local_shards()]
    return [value.to_local() if hasattr(value, "to_local") else value]


class TestWrapperState(FSDPTest):
    world_size = 3

    @property
    def fsdp(self) -> Any:
        return self.api.FullyShardedDataParallel

    def wrapped(self, model: Any = MLP, orig: bool = True, **setup: Any) -> Trial:
        return self.start(model, through=Wrapper({"use_orig_params": orig}), optimizer=ADAMW, **setup)

    def of_type(self, trial: Trial, name: str) -> Any:
        return self.fsdp.state_dict_type(trial.sharded.module, self.api.StateDictType[name])

    def saved(self, trial: Trial, kind: str, to_cpu: bool, **options: bool) -> tuple[Any, Any]:
        """The model's state, and the optimizer's."""
        module, chosen = trial.sharded.module, state_type(self.api, kind, offload_to_cpu=to_cpu, **options)
        with self.fsdp.state_dict_type(module, *chosen):
            return module.state_dict(), self.fsdp.optim_state_dict(module, trial.sharded.optimizer)

    @grid([{"kind": kind, "orig": orig} for kind in TYPES for orig in (False, True)][:-1])
    @conforms("wrapper_state.types")
    def test_round_trip(self, kind: str, orig: bool) -> None:
        source, trial = self.wrapped(Buffered, orig), self.wrapped(Buffered, orig, variant=1)
        source.train(1)
        with self.of_type(source, kind):
            state = source.sharded.module.state_dict()
        held = sum(piece.nbytes for value in state.values() for piece in pieces(value))
        self.assertEqual(held >= source.model_bytes, kind == "FULL_STATE_DICT")
        with trial.loading(source.state()), self.of_type(trial, kind):
            trial.sharded.module.load_state_dict(state)
        trial.train(2)

    @conforms("wrapper_state.types")
    def test_settings(self) -> None:
        trial, kinds = self.wrapped(), self.api.StateDictType
        model = trial.sharded.module
        before = self.fsdp.set_state_dict_type(model, kinds.SHARDED_STATE_DICT)
        with self.of_type(trial, "LOCAL_STATE_DICT"):
            inside = self.fsdp.get_state_dict_type(model.get_submodule("blocks.0"))
        found = [
            (s.state_dict_type, type(s.optim_state_dict_config))
            for s in (before, inside, self.fsdp.get_state_dict_type(model))
        ]
        self.assertEqual(
            found,
            [
                (kinds.FULL_STATE_DICT, self.api.FullOptimStateDictConfig),
                (kinds.LOCAL_STATE_DICT, self.api.LocalOptimStateDictConfig),
                (kinds.SHARDED_STATE_DICT, self.api.ShardedOptimStateDictConfig),
            ],
        )

    @grid([{"kind": "Full"}, {"kind": "Full", "first_only": True}, {"kind": "Sharded"}], to_cpu=(False, True))
    @conforms("wrapper_state.configs")
    @needs_devices(1)
    def test_configs(self, kind: str, to_cpu: bool, first_only: bool = False) -> None:
        trial = self.wrapped()
        trial.train(1)
        weights, state = self.saved(trial, kind, to_cpu, **({"rank0_only": True} if first_only else {}))
        averages = [entries["exp_avg"] for entries in state.get("state", {}).values()]
        places = [
            {piece.device.type for value in values for piece in pieces(value)}
            for values in (weights.values(), averages)
        ]
        due = set() if first_only and self.rank else {"cpu" if to_cpu else self.device.type}
        self.assertEqual(places, [due, due])

    @grid(kind=("Full", "Sharded"), orig=(False, True))
    @conforms("wrapper_state.configs")
    @needs_devices(1)
    def test_offloading_moves_everything_and_changes_nothing(self, kind: str, orig: bool) -> None:
        trial = self.wrapped(Buffered, orig)
        trial.train(1)
        saved = []
        for to_cpu in (False, True):
            entries, of_optimizer = self.saved(trial, kind, to_cpu)
            state = of_optimizer["state"]
            entries |= {f"{name} {key}": value for name in state for key, value in state[name].items()}
            saved.append({name: piece for name, value in entries.items() for piece in pieces(value)})
        self.assertEqual([name for name, piece in saved[1].items() if not piece.is_cpu], [])
        self.assertEqual(
            [name for name, piece in saved[0].items() if piece.is_cpu and "step" not in name], []
        )
        self.compare.identical("left on the device,", {n: t.cpu() for n, t in saved[0].items()}, saved[1])

    @grid(orig=(False, True))
    @conforms("wrapper_state.configs")
    @needs_devices(1)
    def test_optimizer_state_of_an_ignored_module_is_offloaded(self, orig: bool) -> None:
        plain = MLP().to(self.device)
        model = self.fsdp(plain, ignored_modules=[plain.stem], device_id=self.device, use_orig_params=orig)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        model(torch.ones(2, 7, device=self.device)).sum().backward()
        optimizer.step()
        state = self.fsdp.optim_state_dict(model, optimizer)["state"]
        places = [state["stem.weight"], optimizer.state[plain.stem.weight]]
        self.assertEqual(
            [entries["momentum_buffer"].device.type for entries in places], ["cpu", self.device.type]
        )

    @conforms("wrapper_state.optimizer")
    def test_state_of_a_parameter_that_was_frozen_later(self) -> None:
        def averages() -> dict[str, Tensor]:
            state = self.fsdp.optim_state_dict(trial.sharded.module, trial.sharded.optimizer)["state"]
            return {name: entries["exp_avg"] for name, entries in state.items() if "exp_avg" in entries}

        trial = self.wrapped()
        trial.train(1)
        before = averages()
        trial.model.blocks[1].up.requires_grad_(False)
        self.compare.identical("optimizer state of", averages(), before)

    @grid(pair=PAIRS, orig=(False, True))
    @conforms("wrapper_state.optimizer")
    def test_optimizer_resumes(self, pair: str, orig: bool) -> None:
        kind, save, load = PAIRS[pair]
        source, trial = self.wrapped(orig=orig), self.wrapped(orig=orig, variant=1)
        source.train(2)
        with self.of_type(source, kind):
            state = save(self.fsdp, source.sharded.module, source.sharded.optimizer)
        trial.load(source.state())
        with self.of_type(trial, kind):
            load(self.fsdp, trial.sharded.module, trial.sharded.optimizer, state)
        for oracle, earlier in zip(trial.oracles, source.oracles, strict=True):
            oracle.load_optimizer_state(earlier.optimizer_state())
        trial.train(2)

    @grid(orig=(False, True))
    @conforms("wrapper_state.optimizer")
    def test_submodule_that_is_called_module(self, orig: bool) -> None:
        trial = self.wrapped(Namesake, orig)
        trial.train(1)
        weights, state = self.saved(trial, "Full", to_cpu=True)
        self.assertEqual([set(weights), set(state["state"])], [trial.parameter_names] * 2)

    @conforms("wrapper_state.rekey")
    def test_state_of_an_unsharded_run_that_left_a_parameter_out(self) -> None:
        """It has no momentum, unlike its neighbours. Counts of steps could not differ in a flat parameter."""
        trial = self.start(MLP, through=Wrapper({"use_orig_params": False}), optimizer=MOMENTUM_SGD)
        plain, keys = MLP().to(self.device), self.api.OptimStateKeyType
        optimizer = MOMENTUM_SGD(list(plain.named_parameters()))
        plain(torch.ones(2, 7, device=self.device)).sum().backward()
        plain.get_parameter("blocks.1.up.bias").grad = None
        optimizer.step()
        by_name = self.fsdp.rekey_optim_state_dict(optimizer.state_dict(), keys.PARAM_NAME, plain)
        due = {name: entries["momentum_buffer"].cpu() for name, entries in by_name["state"].items()}
        self.fsdp.optim_state_dict_to_load(
            trial.sharded.module, trial.sharded.optimizer, by_name, load_directly=True
        )
        state = self.saved(trial, "Full", to_cpu=True)[1]["state"]
        self.compare.identical("state of", {name: state[name]["momentum_buffer"] for name in due}, due)

    @grid(given=("optim", "optim_input"))
    @conforms("wrapper_state.rekey")
    def test_rekey_follows_the_groups(self, given: str) -> None:
        """Positions are those in the optimizer, whose order is not the model's."""
        plain, keys = MLP(), self.api.OptimStateKeyType
        optimizer = torch.optim.SGD(in_two_groups(plain), lr=0.1, momentum=0.5)
        plain(torch.ones(2, 7)).sum().backward()
        optimizer.step()
        order = {given: optimizer if given == "optim" else in_two_groups(plain)}
        by_name = self.fsdp.rekey_optim_state_dict(optimizer.state_dict(), keys.PARAM_NAME, plain, **order)
        by_id = self.fsdp.rekey_optim_state_dict(by_name, keys.PARAM_ID, plain, **order)
        found = {**by_name["state"], **by_id["state"]}
        due = {name: optimizer.state[p] for name, p in plain.named_parameters()} | optimizer.state_dict()[
            "state"
        ]
        self.compare.identical(
            "momentum of",
            *({str(key): each[key]["momentum_buffer"] for key in each} for each in (found, due)),
        )

    @conforms("wrapper_state.rekey")
    def test_rekey(self) -> None:
        trial, keys = self.wrapped(orig=False), self.api.OptimStateKeyType
        trial.train(2)
        model, optimizer, plain = trial.sharded.module, trial.sharded.optimizer, MLP()
        by_name = self.fsdp.full_optim_state_dict(model, optimizer, rank0_only=False)
        by_id = self.fsdp.rekey_optim_state_dict(copy.deepcopy(by_name), keys.PARAM_ID, plain)
        due = {name: entries["exp_avg"] for name, entries in by_name["state"].items()}
        names = dict(enumerate(name for name, _ in plain.named_parameters()))
        self.compare.identical(
            "state by position of", {names.get(i, ""): e["exp_avg"] for i, e in by_id["state"].items()}, due
        )
        self.assertEqual(by_id["param_groups"][0]["params"], list(names))
        again = self.fsdp.rekey_optim_state_dict(by_id, keys.PARAM_NAME, plain)
        again = self.fsdp.rekey_optim_state_dict(again, keys.PARAM_NAME, plain)  # which changes nothing
        self.assertEqual(sorted(again["param_groups"][0]["params"]), sorted(due))
        self.compare.identical("state by name of", {n: e["exp_avg"] for n, e in again["state"].items()}, due)

    @grid(orig=(False, True))
    @conforms("wrapper_state.recipes")
    def test_distributed_checkpoint(self, orig: bool) -> None:
        source, trial = self.wrapped(orig=orig), self.wrapped(orig=orig, variant=1)
        source.train(2)
        Checkpoint.of(source, Format.SHARDED).restore(trial)
        trial.train(2)

    @conforms("wrapper_state.recipes")
    def test_overflow_in_one_shard(self) -> None:
        trial = self.wrapped(Spiked, loss_scale=8.0)
        trial.train(1, spike=PerRank(lambda place: math.inf if place == 0 else 0.0), element=4)
        trial.train(2)

    @conforms("wrapper_state.recipes")
    @needs_devices(1)
    def test_overflow_in_one_offloaded_shard(self) -> None:
        trial = self.wrapped(Spiked, loss_scale=8.0, offload=True)
        trial.train(1, spike=PerRank(lambda place: math.inf if place == 0 else 0.0), element=4)
        trial.train(1)

    @grid(kind=OPTIMIZERS)
    @conforms("wrapper_state.recipes")
    def test_optimizer(self, kind: str) -> None:
        self.start(MLP, through=Wrapper(), optimizer=OPTIMIZERS[kind]).train(3)

    @grid(kind=TYPES[:2], orig=(False, True))
    @conforms("wrapper_state.types")
    def test_tied_weights(self, kind: str, orig: bool) -> None:
        source, trial = self.wrapped(TiedLM, orig), self.wrapped(TiedLM, orig, variant=1)
        with self.of_type(source, kind):
            state = source.sharded.module.state_dict()
        with trial.loading(source.state()), self.of_type(trial, kind):
            trial.sharded.module.load_state_dict(state)
        trial.train(1)

    @grid(kind=TYPES[:2], orig=(False, True))
    @conforms("wrapper_state.types")
    def test_module_with_two_names(self, kind: str, orig: bool) -> None:
        trial = self.wrapped(Aliased, orig)
        trial.train(1)
        with self.of_type(trial, kind):
            state = trial.sharded.module.state_dict()
        first, second = state["stem.weight"], state["encoder.weight"]
        self.assertIs(type(second), type(first))
        self.assertEqual(pieces(second), pieces(first))

    @conforms("wrapper_state.types")
    def test_sharded_state_on_a_mesh(self) -> None:
        whole = MLP().to(self.device)
        mesh = init_device_mesh(self.device.type, (self.world_size,))
        model = self.fsdp(copy.deepcopy(whole), device_mesh=mesh, device_id=self.device)
        with self.fsdp.state_dict_type(model, self.api.StateDictType.SHARDED_STATE_DICT):
            state = model.state_dict()
        found = {name: entry.full_tensor() for name, entry in state.items()}
        self.compare.identical("whole", found, whole.state_dict())
        shares = {name: math.ceil(len(entry) / self.world_size) for name, entry in state.items()}
        too_large = [name for name, entry in state.items() if len(entry.to_local()) > shares[name]]
        self.assertEqual(too_large, [], "entries with more rows than this rank's share")


class TestIrregularOptimizers(FSDPTest):
    """An ignored module, a frozen unit and two groups. Ranks get equal batches, so their mean is exact."""

    def build(self, plain: Any, orig: bool) -> tuple[Any, Counting]:
        own = copy.deepcopy(plain)
        model = self.api.FullyShardedDataParallel(
            own,
            auto_wrap_policy=self.api.ModuleWrapPolicy({Block}),
            ignored_modules=[own.head],
            use_orig_params=orig,
            device_id=self.device,
        )
        return model, Counting(in_two_groups(model))

    def train(self, model: nn.Module, optimizer: Counting) -> Tensor:
        for _ in range(2):
            output = model(torch.linspace(-1, 1, 14, device=self.device).view(2, 7))
            output.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return output.detach()

    @grid(way=("to_load", "first_rank", "by_input"), orig=(False, True))
    @conforms("wrapper_state.optimizer")
    def test_resumes(self, way: str, orig: bool) -> None:
        fsdp, api, plain = self.api.FullyShardedDataParallel, self.api, MLP().to(self.device)
        plain.blocks[1].requires_grad_(False)
        (source, saver), (model, optimizer) = self.build(plain, orig), self.build(plain, orig)
        self.train(source, saver)
        model.load_state_dict(source.state_dict())
        config = api.FullOptimStateDictConfig(rank0_only=way == "first_rank")
        for each in (source, model):
            fsdp.set_state_dict_type(each, api.StateDictType.FULL_STATE_DICT, optim_state_dict_config=config)
        if way == "by_input":
            state = fsdp.full_optim_state_dict(source, saver, in_two_groups(source), rank0_only=False)
            loadable = fsdp.shard_full_optim_state_dict(state, model, in_two_groups(model))
        else:
            loadable = fsdp.optim_state_dict_to_load(model, optimizer, fsdp.optim_state_dict(source, saver))
        optimizer.load_state_dict(loadable)
        outputs = [{"": self.train(*run)} for run in ((model, optimizer), (source, saver))]
        self.compare.identical("resumed run's output", *outputs)
