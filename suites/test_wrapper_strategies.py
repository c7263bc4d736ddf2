"""Each sharding strategy of FSDP1, under everything else that the class does."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fsdp_conformance import (
    ADAMW,
    PLAIN_SGD,
    Clip,
    Drive,
    FSDPTest,
    Precision,
    Trial,
    Wrapper,
    conforms,
    grid,
    needs_devices,
    recipe,
)
from fsdp_conformance.models import MLP, Block, Buffered, Stack, TiedLM

STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD")
BF16 = Precision(torch.bfloat16)
BOTH = (False, True)
A_UNIT_TWICE = (0, 1, 0, 2)
WIDTH = 128
UNIT = WIDTH * WIDTH * 4
#: The last layer is the root's.
FOUR_OF_FIVE = [f"layers.{index}" for index in range(4)]


class StrategyTest(FSDPTest):
    def through(self, strategy: str, orig: bool, **keywords: Any) -> Wrapper:
        chosen = {"sharding_strategy": self.api.ShardingStrategy[strategy], "use_orig_params": orig}
        return Wrapper(chosen | keywords)

    def gathers_so_far(self) -> int:
        return sum(c.kind == "all_gather" for c in self.collectives_so_far())


class Regularized(Block):
    """It finds its weights through `parameters()`, as a penalty or Transformers' `dtype` does."""

    def branch(self, x: Tensor) -> Tensor:
        return super().forward(x) * torch.stack([p.square().mean() for p in self.parameters()]).sum().cos()

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(self.branch, x, use_reentrant=False)


class Stopping(Stack):
    """It can stop early, as a model does that is probed for features."""

    def forward(self, x: Tensor, layers: int = 2) -> Tensor:
        for layer in self.layers[:layers]:
            x = layer(x).tanh()
        return x


def regularized() -> MLP:
    model = MLP(depth=2)
    model.blocks[1] = Regularized()
    return model


def on_host(module: nn.Module) -> dict[str, Tensor]:
    return {name: parameter.detach().to("cpu", copy=True) for name, parameter in module.named_parameters()}


class TestResults(StrategyTest):
    def change_while_summoned(self, trial: Trial, **options: bool) -> None:
        module: Any = trial.sharded.module
        state = trial.state()
        halved = {name: t / 2 if name in trial.parameter_names else t for name, t in state.items()}
        with trial.loading(halved), module.summon_full_params(module, **options), torch.no_grad():
            found = on_host(module)
            self.compare.identical("summoned", found, {name: state[name] for name in found})
            if options.get("offload_to_cpu"):
                self.assertEqual({parameter.device.type for parameter in module.parameters()}, {"cpu"})
            for parameter in module.parameters():
                parameter.mul_(0.5)

    @grid(strategy=STRATEGIES, orig=(False, True), low=(False, True))
    @conforms("wrapper_strategies.results")
    def test_accumulate_summon_and_clip(self, strategy: str, orig: bool, low: bool) -> None:
        setup = {"precision": BF16} if low else {}
        trial = self.start(TiedLM, through=self.through(strategy, orig), clip=Clip(0.25), **setup)
        trial.train(1, syncs=(False, True, True))
        self.change_while_summoned(trial)
        trial.evaluate()
        trial.train(1)

    @grid(strategy=STRATEGIES)
    @conforms("wrapper_strategies.results")
    def test_new_memory_for_parameters_and_gradients(self, strategy: str) -> None:
        """Upcasts and pruning assign to `data`, and gradient surgery to `grad`."""
        trial = self.start(Stack, through=self.through(strategy, True))
        for _ in range(2):
            with trial.loading({name: tensor / 2 for name, tensor in trial.state().items()}):
                for parameter in trial.sharded.module.parameters():
                    parameter.data = parameter.data / 2
            trial.accumulate(last=False)
            for optimizer in trial.optimizers:
                for parameter in (p for p in optimizer.param_groups[0]["params"] if p.grad is not None):
                    parameter.grad = parameter.grad / 2
            trial.train(1)

    @grid(orig=(False, True))
    @conforms("wrapper_strategies.results")
    @needs_devices(1)
    def test_summon_to_the_host(self, orig: bool) -> None:
        trial = self.start(Buffered, through=self.through("FULL_SHARD", orig))
        trial.train(1)
        self.change_while_summoned(trial, offload_to_cpu=True)
        trial.train(1)

    @grid(strategy=STRATEGIES, orig=(False, True))
    @conforms("wrapper_strategies.results")
    def test_full_states(self, strategy: str, orig: bool) -> None:
        source, trial = (
            self.start(Buffered, through=self.through(strategy, orig), optimizer=ADAMW, variant=variant)
            for variant in range(2)
        )
        source.train(1)
        fsdp, saver, loader = self.api.FullyShardedDataParallel, source.sharded, trial.sharded
        weights, state = saver.module.state_dict(), fsdp.optim_state_dict(saver.module, saver.optimizer)
        with trial.loading(source.state()):
            loader.module.load_state_dict(weights)
        fsdp.optim_state_dict_to_load(loader.module, loader.optimizer, state, load_directly=True)
        for oracle, earlier in zip(trial.oracles, source.oracles, strict=True):
            oracle.load_optimizer_state(earlier.optimizer_state())
        trial.train(1)

    @grid(strategy=STRATEGIES)
    @conforms("wrapper_strategies.results")
    def test_recomputed_forward_walks_its_parameters(self, strategy: str) -> None:
        self.start(regularized, through=self.through(strategy, orig=True)).train(2)

    @grid([{"low": False}, {"low": True}, {"low": False, "before_the_step": True}], strategy=STRATEGIES)
    @conforms("wrapper_strategies.results")
    def test_evaluation_leaves_a_prefetched_unit_unused(
        self, strategy: str, low: bool, before_the_step: bool = False
    ) -> None:
        through = self.through(strategy, orig=True, forward_prefetch=True)
        trial = self.start(Stopping, through=through, precision=BF16 if low else Precision())
        trial.train(1)
        if before_the_step:
            trial.accumulate()
        trial.evaluate(layers=1)
        if before_the_step:
            trial.step()
        trial.train(2)

    @grid(strategy=STRATEGIES, orig=BOTH)
    @conforms("wrapper_strategies.results")
    def test_one_load_after_another(self, strategy: str, orig: bool) -> None:
        trial = self.start(Stack, through=self.through(strategy, orig))
        for factor in (0.5, 0.25):
            trial.load({name: tensor * factor for name, tensor in trial.origin.items()})
        trial.train(1)

    @grid(strategy=STRATEGIES)
    @conforms("wrapper_strategies.results")
    def test_clipping_before_any_forward(self, strategy: str) -> None:
        trial = self.start(TiedLM, through=self.through(strategy, orig=True))
        module: Any = trial.sharded.module
        self.assertEqual(float(module.clip_grad_norm_(1.0)), 0.0)
        trial.train(1)

    @grid(way=("type", "text", "index"))
    @conforms("wrapper_strategies.results")
    @needs_devices(1)
    def test_device_is_named_by(self, way: str) -> None:
        names = {"type": torch.device(self.device.type), "text": str(self.device), "index": self.device.index}
        self.start(TiedLM, through=self.through("FULL_SHARD", True, device_id=names[way])).train(1)

    @grid([{}, {"placed": True}], kind=("parameter", "buffer"), count=(1, 2))
    @conforms("wrapper_strategies.results")
    @needs_devices(1)
    def test_smallest_modules(self, kind: str, count: int, placed: bool = False) -> None:
        """Their forward takes nothing. Unless they are `placed`, the wrapper moves them from the host."""

        class Sums(nn.Module):
            def forward(self) -> Tensor:
                return torch.cat([getattr(self, f"t{index}") for index in range(count)]).sum()

        module = Sums()
        for index in range(count):
            ones = torch.ones(4, device=self.device if placed else None)
            setattr(module, f"t{index}", nn.Parameter(ones) if kind == "parameter" else nn.Buffer(ones))
        model = self.api.FullyShardedDataParallel(module, device_id=None if placed else self.device)
        self.assertEqual({t.device for t in (*model.parameters(), *model.buffers())}, {self.device})
        output = model()
        self.assertEqual((output.device, float(output.detach())), (self.device, 4.0 * count))

    @grid(strategy=STRATEGIES)
    @conforms("wrapper_strategies.results")
    def test_two_forwards_of_a_root_without_parameters(self, strategy: str) -> None:
        trial = self.start(Stack, through=self.through(strategy, orig=False))
        for _ in range(2):
            trial.backward(trial.forward(), trial.forward())
            trial.step()
        trial.check_weights()

    @conforms("wrapper_strategies.results")
    def test_scaler_takes_half_precision_gradients(self) -> None:
        model = self.api.FullyShardedDataParallel(
            nn.Linear(4, 4, bias=False, device=self.device, dtype=torch.float16), device_id=self.device
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        scaler = self.api.ShardedGradScaler(self.device.type, init_scale=4.0)
        scaler.scale(
            model(torch.ones(1, 4, device=self.device, dtype=torch.float16)).float().sum()
        ).backward()
        scaler.unscale_(optimizer)
        self.assertEqual({g for p in model.parameters() for g in p.grad.flatten().tolist()}, {1.0})

    @grid(strategy=STRATEGIES, order=(1.0, math.inf))
    @conforms("wrapper_strategies.results")
    def test_clipping_counts_ignored_parameters_once(self, strategy: str, order: float) -> None:
        """Every gradient is 1, and 3 in the ignored layer."""

        class Sums(nn.Sequential):
            def forward(self: Any, x: Tensor) -> Any:
                return x * (self[0].weight.sum() + 3 * self[1].weight.sum())

        layers: Any = Sums(*(nn.Linear(2, 2, bias=False) for _ in range(2))).to(self.device)
        model = self.api.FullyShardedDataParallel(
            layers,
            sharding_strategy=self.api.ShardingStrategy[strategy],
            ignored_modules=[layers[1]],
            device_id=self.device,
        )
        model(torch.ones((), device=self.device)).backward()
        norm = 16.0 if order == 1 else 3.0
        self.assertEqual(float(model.clip_grad_norm_(norm / 2, order)), norm)
        self.assertEqual(layers[1].weight.grad, torch.full((2, 2), 1.5, device=self.device))


@needs_devices(1)
class TestEveryOption(StrategyTest):
    """These options choose each other's code paths, so that a fault often takes three or four of them."""

    def options(self, strategy: str, offload: bool, low: bool, orig: bool, early: bool) -> dict[str, Any]:
        prefetch = self.api.BackwardPrefetch["BACKWARD_PRE" if early else "BACKWARD_POST"]
        through = self.through(
            strategy, orig, backward_prefetch=prefetch, forward_prefetch=early, limit_all_gathers=not early
        )
        return {"through": through, "offload": offload, "precision": BF16 if low else Precision()}

    @grid(strategy=STRATEGIES, offload=BOTH, low=BOTH, orig=BOTH, early=BOTH)
    @conforms("wrapper_strategies.results")
    def test_results(self, **options: Any) -> None:
        trial = self.start(MLP, optimizer=PLAIN_SGD, **self.options(**options))
        trial.train(2, route=A_UNIT_TWICE)
        trial.evaluate()
        if options["orig"]:
            trial.set_requires_grad("blocks.1.up", False)
        trial.train(1)
        trial.sharded.module.apply(lambda _: None)
        trial.train(1)

    @grid(strategy=STRATEGIES, offload=BOTH, low=BOTH, early=BOTH)
    @conforms("wrapper_strategies.results")
    def test_timing(self, **options: Any) -> None:
        def scenario(drive: Drive) -> None:
            drive.preload(4)
            drive.train(2, route=A_UNIT_TWICE)
            drive.evaluate()
            drive.train(1)

        self.check_timing_independence(MLP, scenario, **self.options(orig=options["early"], **options))

    @grid(strategy=STRATEGIES, orig=BOTH, world_size=(1, 2))
    @conforms("wrapper_strategies.results")
    def test_offloaded_shards_return_to_the_host(self, strategy: str, orig: bool) -> None:
        trial = self.start(MLP, through=self.through(strategy, orig), offload=True)
        module: Any = trial.sharded.module
        trial.train(1)
        with module.summon_full_params(module):
            pass
        trial.load(trial.state())
        places = {(p.device.type, p.is_pinned()) for p in module.parameters() if p.numel()}
        self.assertEqual(places, {("cpu", True)})
        trial.train(1)


class TestSchedule(StrategyTest):
    @grid(strategy=STRATEGIES, orig=(False, True))
    @conforms("wrapper_strategies.gathers")
    def test_gathers(self, strategy: str, orig: bool) -> None:
        drive = self.drive(partial(Stack, (8,) * 6), units=FOUR_OF_FIVE, through=self.through(strategy, orig))
        for _ in range(2):
            start, forward, middle = self.gathers_so_far(), drive.forward(), self.gathers_so_far()
            drive.backward(forward)
            due = {"FULL_SHARD": (5, 4), "SHARD_GRAD_OP": (5, 0), "NO_SHARD": (0, 0)}[strategy]
            self.assertEqual((middle - start, self.gathers_so_far() - middle), due)
            drive.step()

    @grid(prefetch=("BACKWARD_PRE", "BACKWARD_POST"))
    @conforms("wrapper_strategies.gathers")
    def test_prefetches_in_later_steps(self, prefetch: str) -> None:
        keywords = {"backward_prefetch": self.api.BackwardPrefetch[prefetch], "forward_prefetch": True}
        drive = self.drive(partial(Stack, (8,) * 5), through=Wrapper(keywords))
        counts: list[int] = []

        def note(*_: object) -> None:
            counts.append(self.gathers_so_far())

        drive.train(1)
        for layer in drive.model.layers:
            layer.module.register_forward_pre_hook(note)
            layer.module.register_forward_hook(lambda _, __, out: out.register_hook(note) and out.clone())
        for _ in range(2):
            counts[:] = [self.gathers_so_far()]
            drive.accumulate()
            note()
            backward = [6, 7, 8, 8] if prefetch == "BACKWARD_PRE" else [5, 6, 7, 8]
            self.assertEqual([count - counts[0] for count in counts[1:]], [2, 3, 4, 4, *backward, 8])
            drive.step()


@needs_devices(1)
class TestMemory(StrategyTest):
    def check_held(self, when: str, due: int) -> None:
        slack = UNIT // 8 + self.meter.rounding(2)
        self.meter.check(f"held {when}, beyond what is due", self.meter.on_device() - due, slack, above=due)

    def read_everything(self, drive: Drive) -> None:
        module: Any = drive.sharded.module
        with module.summon_full_params(module):
            pass
        module.load_state_dict(module.state_dict())

    @grid(strategy=STRATEGIES, low=(False, True), orig=(False, True))
    @conforms("wrapper_strategies.freed")
    def test_only_shards_between_passes(self, strategy: str, low: bool, orig: bool) -> None:
        self.meter = self.memory_meter()
        drive = self.drive(
            partial(Stack, (WIDTH,) * 5, bias=False, rows=1),
            through=self.through(strategy, orig),
            precision=BF16 if low else Precision(),
            optimizer=recipe(torch.optim.SGD, lr=0.01, foreach=False),
        )
        shards = drive.model_bytes // (1 if strategy == "NO_SHARD" else self.world_size)
        self.check_held("after wrapping", shards)
        for _ in range(2):
            drive.accumulate_all((False, True))
            self.check_held("after the last backward", 2 * shards)
            drive.step()
            self.read_everything(drive)
            self.check_held("after summoning, saving and loading", shards)
