"""Getting state out of a sharded model, and back in."""

from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)

from fsdp_conformance import (
    ADAMW,
    Checkpoint,
    Feature,
    Format,
    FSDPTest,
    FullyShard,
    ModelFactory,
    Precision,
    Units,
    conforms,
    grid,
    needs_features,
)
from fsdp_conformance.models import MLP, Block, Buffered, ConvNet, Stack, Transformer

VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {},
    "one_unit": {"units": Units.ROOT},
    "frozen": {"frozen": ("blocks.0",)},
    "mixed_precision": {"precision": Precision(torch.bfloat16)},
    "adamw": {"optimizer": ADAMW},
}
#: Setups over four ranks.
WORLDS: dict[str, dict[str, Any]] = {
    "4": {},
    "3and1": {"groups": ((0, 1, 2), (3,))},
    "2and2": {"groups": ((0, 1), (2, 3))},
    "2x2": {"replicas": 2},
}


class Remembering(Block):
    """Has state that is no tensor, as the layers of some libraries do."""

    note = "new"

    def get_extra_state(self) -> dict[str, str]:
        return {"note": self.note}

    def set_extra_state(self, state: dict[str, str]) -> None:
        self.note = state["note"]


def remembering_mlp() -> MLP:
    model = MLP(depth=1)
    model.blocks.append(Remembering())
    return model


class TestFullState(FSDPTest):
    world_size = 3

    @grid(model=(Buffered, ConvNet, Transformer))
    @conforms("checkpoint.full-state")
    def test_loads_into_an_unwrapped_model(self, model: ModelFactory) -> None:
        trial = self.start(model)
        trial.train(1)
        unwrapped: Any = model()
        unwrapped.load_state_dict(state := trial.state(), strict=True)
        self.compare.identical("state", state, unwrapped.state_dict())

    @grid(reshard=(True, False))
    @conforms("checkpoint.snapshot")
    def test_current_at_every_point(self, reshard: bool) -> None:
        trial = self.start(Buffered, reshard_after_forward=reshard)
        for _ in range(2):
            trial.accumulate(last=False)
            trial.check_weights()
            trial.accumulate()
            trial.check_weights()
            trial.step()
            trial.check_weights()
            trial.evaluate()
            trial.check_weights()

    @conforms("checkpoint.save-anytime")
    def test_between_forward_and_backward(self, trigger: bool) -> None:
        trial = self.start(MLP)
        for _ in range(2):
            forward = trial.forward()
            if trigger:
                trial.check_weights()
            trial.backward(forward)
            trial.step()
            trial.check_weights()


class TestLoading(FSDPTest):
    world_size = 3

    @grid(
        [{"variant": name} for name in VARIANTS if name != "adamw"] + [{"variant": "plain", "world_size": 1}]
    )
    @conforms("checkpoint.load")
    def test_load_into_a_new_model(self, variant: str) -> None:
        source = self.drive(Buffered, variant=1)
        source.train(1)
        trial = self.start(Buffered, **VARIANTS[variant])
        trial.load(state := source.state())
        self.compare.identical("loaded", trial.state(), state)
        trial.train(2)

    @grid(world_size=(4,))
    @conforms("checkpoint.load")
    def test_load_with_empty_shards(self) -> None:
        trial = self.start(lambda: Stack((5, 2, 3, 1)), variant=1)  # or it has the loaded weights already
        trial.load(Stack((5, 2, 3, 1)).state_dict())
        trial.train(1)

    @needs_features(Feature.LOAD_STATE)
    @conforms("checkpoint.load")
    def test_extra_state(self) -> None:
        source, target = self.drive(remembering_mlp), self.drive(remembering_mlp)
        saved, loaded = (
            next(m for m in d.model.modules() if isinstance(m, Remembering)) for d in (source, target)
        )
        source.train(1)
        saved.note = "trained"
        found = source.sharded.full_state()
        state = source.state() | self.exchange({k: v for k, v in found.items() if not torch.is_tensor(v)})[0]
        target.sharded.load_full_state(state)
        self.assertEqual(loaded.note, "trained")

    def roll_back(self, format: Format, *, forward_first: bool, **setup: Any) -> None:
        trial = self.start(Buffered, **setup)
        trial.train(1)
        saved = Checkpoint.of(trial, format)
        trial.train(1)
        if forward_first:
            trial.evaluate(grad=True)
        saved.restore(trial)
        trial.evaluate()  # before any read of the state, which could refresh a stale copy
        self.compare.identical("loaded", trial.state(), saved.state)
        trial.train(2)

    @grid(variant=("plain", "mixed_precision"))
    @conforms("checkpoint.load")
    def test_load_between_steps(self, variant: str) -> None:
        self.roll_back(Format.FULL, forward_first=False, **VARIANTS[variant])

    @grid(format=(Format.FULL, Format.SHARDED), reshard=(True, False))
    @conforms("checkpoint.load-anytime")
    def test_load_after_a_forward(self, format: Format, reshard: bool, trigger: bool) -> None:
        self.roll_back(format, forward_first=trigger, reshard_after_forward=reshard)

    @conforms("checkpoint.load-anytime")
    def test_load_between_backward_and_step(self, trigger: bool) -> None:
        trial = self.start(MLP, variant=1)  # or it has the loaded weights already
        if trigger:
            trial.accumulate()
        trial.load(MLP().state_dict())
        trial.zero_grad()
        trial.train(2)

    @grid(way=("sharded", "full", "broadcast"))
    @conforms("checkpoint.partial")
    def test_only_the_trainable_part(self, way: str) -> None:
        frozen = ("stem", "blocks.0", "blocks.1.up")
        source, target = (self.start(MLP, through=FullyShard(), frozen=frozen, variant=n) for n in range(2))
        source.train(1)
        target.train(1)
        is_full, broadcasts = way != "sharded", way == "broadcast"
        saving = StateDictOptions(is_full, cpu_offload=broadcasts, ignore_frozen_params=True)
        saved = get_model_state_dict(source.model, options=saving)
        due = target.state() | {name: t for name, t in source.state().items() if not name.startswith(frozen)}
        with target.loading(due):
            loading = StateDictOptions(is_full, strict=False, broadcast_from_rank0=broadcasts)
            set_model_state_dict(target.model, saved, options=loading)
        self.compare.identical("loaded", target.state(), due)
        target.train(1)

    @grid(variant=("plain", "mixed_precision"))
    @conforms("checkpoint.local")
    def test_local_state(self, variant: str) -> None:
        self.roll_back(Format.LOCAL, forward_first=False, **VARIANTS[variant])

    @grid(reshard=(True, False))
    @conforms("checkpoint.local-anytime")
    def test_local_state_after_a_forward(self, reshard: bool, trigger: bool) -> None:
        self.roll_back(Format.LOCAL, forward_first=trigger, reshard_after_forward=reshard)

    @grid(flaw=("missing_key", "unknown_key", "extra_row", "transposed"), world_size=(2,))
    @conforms("checkpoint.wrong")
    def test_wrong_state_is_refused(self, flaw: str) -> None:
        trial, state, name = self.start(MLP), MLP().state_dict(), "blocks.1.up.weight"
        trial.load(state)
        weight = state.pop(name)
        state |= {
            "missing_key": {},
            "unknown_key": {name: weight, "blocks.1.side.weight": weight},
            "extra_row": {name: torch.cat([weight, weight[:1]])},
            "transposed": {name: weight.t().contiguous()},
        }[flaw]
        with self.must_raise(f"loading a state with a flaw ({flaw})"):
            trial.sharded.load_full_state(state)  # not `trial.load`: the oracle would refuse it too


class TestFolders(FSDPTest):
    world_size = 3

    @grid(variant=VARIANTS)
    @conforms("checkpoint.resume")
    def test_resumed_run_is_identical(self, variant: str) -> None:
        original = self.start(Buffered, **VARIANTS[variant])
        original.train(2)
        saved = Checkpoint.of(original, Format.SHARDED)
        original.train(2)
        resumed = self.start(Buffered, variant=1, **VARIANTS[variant])
        saved.restore(resumed)
        resumed.train(2)
        self.compare.identical("resumed run's", resumed.state(), original.state())

    @conforms("checkpoint.resume")
    def test_saving_before_the_first_step_changes_nothing(self) -> None:
        trial = self.start(MLP, optimizer=ADAMW)
        Checkpoint.of(trial, Format.SHARDED)
        trial.train(2)

    @grid(
        [
            {"saved": a, "loaded": b}
            for a, b in (("4", "3and1"), ("3and1", "4"), ("4", "2x2"), ("2x2", "2and2"))
        ],
        world_size=(4,),
    )
    @conforms("checkpoint.reshard")
    def test_another_world_size(self, saved: str, loaded: str) -> None:
        source = self.start(Buffered, optimizer=ADAMW, **WORLDS[saved])
        source.train(2)
        checkpoint = self.exchange(Checkpoint.of(source, Format.SHARDED))[0]
        target = self.start(Buffered, optimizer=ADAMW, variant=1, **WORLDS[loaded])
        checkpoint.restore(target)
        self.compare.identical("loaded", target.state(), checkpoint.state)
        target.train(2)
