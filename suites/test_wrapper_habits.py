"""What programs do around FSDP1 beside one forward, one backward and one step."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fsdp_conformance import FSDPTest, Model, Precision, Wrapper, conforms, grid, needs_devices
from fsdp_conformance.models import MLP, Block, Buffered, Stack

BOTH = (False, True)


class SelfTraining(MLP):
    """As under Lightning's manual optimization, whose training step runs inside the root's forward."""

    def forward(self, x: Tensor, inside: bool = False) -> Tensor:  # type: ignore[override]
        output = super().forward(x)
        if inside:
            Model.loss(output, 0.0).backward()
        return output


def backward_inside(model: Callable[..., Tensor], x: Tensor) -> None:
    model(x, inside=True)


class TestWrapperHabits(FSDPTest):
    def fsdp(self, module: nn.Module, **options: Any) -> Any:
        return self.api.FullyShardedDataParallel(module, device_id=self.device, **options)

    @grid(first=BOTH, orig=BOTH)
    @conforms("wrapper_habits.modes")
    def test_inference_mode(self, first: bool, orig: bool, trigger: bool) -> None:
        trial = self.start(MLP, through=Wrapper({"use_orig_params": orig}))
        trial.train(0 if first else 1)
        with torch.inference_mode(trigger):
            trial.evaluate()
        trial.train(1)

    @conforms("wrapper_habits.modes")
    def test_backward_inside_the_forward(self, trigger: bool) -> None:
        trial = self.start(SelfTraining, through=Wrapper())
        trial.accumulate_by(backward_inside) if trigger else trial.accumulate()
        trial.step()
        trial.train(1)

    @grid(model=(MLP, Stack), orig=BOTH)
    @conforms("wrapper_habits.set-up")
    @needs_devices(1)
    def test_broadcast_from_the_host(self, model: Any, orig: bool) -> None:
        """Also where the root has buffers and no parameters."""
        plain = model()
        plain.register_buffer("note", torch.zeros(3))
        plain.register_buffer("unsaved", torch.zeros(2, dtype=torch.int64), persistent=False)
        for tensor in (*plain.parameters(), *plain.buffers()):
            tensor.data.fill_(self.rank + 1)
        policy = self.api.ModuleWrapPolicy({Block if model is MLP else nn.Linear})
        wrapped = self.fsdp(plain, auto_wrap_policy=policy, sync_module_states=True, use_orig_params=orig)
        tensors = [*wrapped.state_dict().values(), plain.unsaved]
        found = {(t.device.type, value) for t in tensors for value in t.unique().tolist()}
        self.assertEqual(found, {(self.device.type, 1)})

    @grid(by=("modules", "parameters"))
    @conforms("wrapper_habits.set-up")
    @needs_devices(1)
    def test_ignored_parameters_stay_on_the_host(self, by: str) -> None:
        """One list serves every wrapper, so most of it lies outside each."""
        model: Any = MLP()
        model.blocks[0].table, model.table, stranger = (nn.Embedding(3, 2) for _ in range(3))
        tables = [model.blocks[0].table, model.table, stranger]
        ignored = tables if by == "modules" else [table.weight for table in tables]
        for index, block in enumerate(model.blocks):
            model.blocks[index] = self.fsdp(block, ignored_states=ignored)
        wrapped = self.fsdp(model, ignored_states=ignored)
        wrapped(torch.ones(1, 7, device=self.device)).sum().backward()
        self.assertEqual(
            {(table.weight.device.type, table.weight.shape) for table in tables}, {("cpu", (3, 2))}
        )

    @grid([{"by": "modules"}, {"by": "modules", "start": "meta"}, {"by": "parameters"}])
    @conforms("wrapper_habits.set-up")
    @needs_devices(1)
    def test_what_an_inner_wrapper_ignores_is_left_alone(self, by: str, start: str = "cpu") -> None:
        """By the wrappers around it, by their initialisation, and by a state."""
        model: Any = Buffered().to(start)
        model.blocks[1].table = table = nn.BatchNorm1d(3, track_running_stats=by == "modules")
        due = {name: tensor.fill_(3).clone() for name, tensor in table.state_dict().items()}
        policy = self.api.MixedPrecision(buffer_dtype=torch.float64)
        ignored = [table] if by == "modules" else list(table.parameters())
        model.blocks[1] = self.fsdp(model.blocks[1], ignored_states=ignored, mixed_precision=policy)
        wrapped = self.fsdp(model, mixed_precision=policy)
        wrapped(torch.ones(1, 7, device=self.device)).sum().backward()
        state = wrapped.state_dict()
        found = [{name: state[f"blocks.1.table.{name}"] for name in due}, dict(table.state_dict())]
        self.assertEqual(found, [due, due], exact_device=True)

    @grid(orig=BOTH)
    @conforms("wrapper_habits.set-up")
    def test_names_lead_to_their_tensors(self, orig: bool) -> None:
        """Optimizers' groups and freezing find parameters by walking the modules."""
        module = self.drive(Buffered, through=Wrapper({"use_orig_params": orig})).sharded.module
        walked = {
            f"{path}.{name}".lstrip("."): id(tensor)
            for path, inner in module.named_modules()
            for name, tensor in (*inner.named_parameters(recurse=False), *inner.named_buffers(recurse=False))
        }
        named = {name: id(tensor) for name, tensor in (*module.named_parameters(), *module.named_buffers())}
        self.assertEqual(named, walked)

    @grid(strategy=("FULL_SHARD", "NO_SHARD"), keep=BOTH)
    @conforms("wrapper_options.precision")
    @needs_devices(1)
    def test_offloaded_gradients_in_low_precision(self, strategy: str, keep: bool) -> None:
        model = self.fsdp(
            Block(),
            mixed_precision=self.api.MixedPrecision(torch.bfloat16, keep_low_precision_grads=keep),
            sharding_strategy=self.api.ShardingStrategy[strategy],
            cpu_offload=self.api.CPUOffload(offload_params=True),
        )
        model(torch.ones(1, 11, device=self.device)).sum().backward()
        found = {(p.grad.dtype, p.grad.device.type) for p in model.parameters()}
        self.assertEqual(found, {(torch.bfloat16 if keep else torch.float32, "cpu")})

    @conforms("wrapper_options.order-check")
    def test_order_check_accepts_two_models_and_evaluations(self) -> None:
        level = dist.get_debug_level()
        self.addCleanup(dist.set_debug_level, level)
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        models = MLP, partial(Stack, (3, 5, 4))
        trials = [self.start(model, through=Wrapper(), precision=Precision()) for model in models]
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Forward order differs")
            for trial in trials * 2:
                trial.train(1)
                trial.evaluate()
                trial.evaluate()
