"""What the settings of `fully_shard`, and the methods of its modules, change in gathers and reductions."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from fsdp_conformance import (
    PLAIN_SGD,
    UNIT_SGD,
    Collective,
    FSDPTest,
    FullyShard,
    PerRank,
    Precision,
    conforms,
    grid,
    needs_api,
)
from fsdp_conformance.models import MLP, Experts, Stack, Summed, TiedLM

WIDTHS = (8, 12, 4, 16, 20)
#: The size of each layer's gather, by which it is known.
LAYER_OF = {4 * (a * b + b): index for index, (a, b) in enumerate(pairwise(WIDTHS))}
LAYERS = partial(Stack, WIDTHS)


def gathered(seen: list[Collective]) -> list[int | None]:
    return [LAYER_OF.get(c.nbytes) for c in seen if c.kind == "all_gather"]


def on_each_unit(change: Callable[[Any], object]) -> FullyShard:
    return FullyShard(configure=lambda model: [change(m) for m in model.modules() if hasattr(m, "unshard")])


class TestGathers(FSDPTest):
    @grid(size=(1, 2, 3, 6), world_size=(6,))
    @conforms("controls.reshard-group")
    def test_reshard_to_neighbours(self, size: int) -> None:
        trial = self.start(MLP, through=FullyShard({"reshard_after_forward": size}))
        forward = trial.forward()
        with self.collectives() as seen:
            trial.backward(forward)
        first = self.rank - self.rank % size
        due = {tuple(range(first, first + size))} if size > 1 else set()
        self.assertEqual({c.ranks for c in seen if c.kind == "all_gather"}, due)
        trial.step()
        trial.train(1)

    @grid(world_size=(4,))
    @conforms("controls.reshard-group")
    def test_neighbours_and_a_prefetch_that_backward_does_not_use(self) -> None:
        trial = self.start(LAYERS, through=FullyShard({"reshard_after_forward": 2}), frozen=("layers.0",))
        trial.model.layers[1].set_modules_to_backward_prefetch([trial.model.layers[0]])
        trial.model.set_is_last_backward(False)
        trial.accumulate(last=False)
        trial.model.set_is_last_backward(True)
        trial.train(2)

    @grid(recurse=(False, True))
    @conforms("controls.stay-whole")
    def test_whole_after_backward(self, recurse: bool) -> None:
        trial = self.start(LAYERS, through=FullyShard())
        trial.model.set_reshard_after_backward(False, recurse=recurse)
        trial.model.layers[1].set_reshard_after_backward(False)
        trial.accumulate(last=False)
        trial.model.set_reshard_after_backward(True)
        with self.collectives(may_be_empty=True) as seen:
            forward = trial.forward()
        self.assertEqual(gathered(seen), [] if recurse else [0, 2, 3])
        trial.backward(forward)
        trial.step()
        trial.train(1)

    @grid(recurse=(False, True))
    @conforms("controls.stay-whole")
    def test_whole_after_forward(self, recurse: bool) -> None:
        drive = self.drive(LAYERS, through=FullyShard())
        drive.model.set_reshard_after_forward(False, recurse=recurse)
        drive.model.layers[1].set_reshard_after_forward(False)
        forward = drive.forward()
        with self.collectives() as seen:
            drive.backward(forward)
        self.assertEqual(gathered(seen), [] if recurse else [3, 2, 0])

    @conforms("controls.stay-whole")
    def test_sync_is_off_for_one_unit(self) -> None:
        trial = self.start(MLP, through=FullyShard())
        with self.collectives() as usual:
            trial.accumulate()
        trial.step()
        forward = trial.forward()
        trial.model.set_requires_gradient_sync(False, recurse=False)
        with self.collectives() as seen:
            trial.backward(forward)
        self.assertEqual(sum(c.scatters_sums for c in seen), sum(c.scatters_sums for c in usual) - 1)

    @conforms("controls.unshard")
    def test_asynchronous_unshard(self) -> None:
        trial = self.start(LAYERS, through=FullyShard())
        trial.train(1)
        due = trial.state()["layers.0.weight"]
        with self.collectives(may_be_empty=True) as started:
            handle = trial.model.layers[0].unshard(async_op=True)
            trial.model.layers[2].unshard(async_op=True)  # The forward has to wait for this one.
        handle.wait()
        self.compare.identical("unsharded", {"weight": trial.model.layers[0].weight}, {"weight": due})
        with self.collectives() as later:
            trial.evaluate()
        found = (isinstance(handle, self.api.UnshardHandle), gathered(started), gathered(later))
        self.assertEqual(found, (True, [0, 2], [1, 3]))
        trial.train(2)

    @conforms("controls.unshard")
    def test_unshard_before_any_forward(self) -> None:
        trial = self.start(LAYERS, through=FullyShard(), precision=Precision(torch.bfloat16))
        layer, due = trial.model.layers[1], trial.origin["layers.1.weight"].bfloat16()
        trial.model.unshard(async_op=True).wait()  # The root has no parameters.
        self.assertIsNone(layer.unshard())
        self.compare.identical("unsharded", {"weight": layer.weight}, {"weight": due})
        layer.reshard()
        self.assertTrue(hasattr(layer.weight, "placements"), "the weight is still unsharded after `reshard`")
        trial.train(2)

    @grid([{"recurse": False}, {"recurse": True}, {"recurse": False, "reshard": 2, "world_size": 4}])
    @conforms("controls.keep-storage")
    @needs_api("FSDPModule.set_keep_unsharded_storage")
    def test_storage_is_kept(self, recurse: bool, reshard: int | None = None) -> None:
        through = FullyShard({} if reshard is None else {"reshard_after_forward": reshard})
        trial, shown = self.start(LAYERS, through=through), {}
        for index, layer in enumerate(trial.model.layers):
            layer.register_forward_pre_hook(lambda layer, *_, at=index: shown.update({at: layer.weight}))

        def addresses() -> dict[int, int]:
            return {at: weight.data_ptr() for at, weight in shown.items() if weight.untyped_storage().size()}

        def addresses_after_a_step() -> dict[int, int]:
            forward = trial.forward()
            after_forward = addresses()
            trial.backward(forward)
            trial.check_gradients()
            trial.step()
            trial.check_weights()
            self.assertEqual(after_forward, addresses(), "storage after forward, and after the step")
            return addresses()

        trial.model.set_keep_unsharded_storage(True, recurse=recurse)
        trial.model.layers[1].set_keep_unsharded_storage(True)
        first = addresses_after_a_step()
        self.assertEqual((list(first), addresses_after_a_step()), ([0, 1, 2, 3] if recurse else [1], first))
        trial.model.set_keep_unsharded_storage(False)
        self.assertEqual(addresses_after_a_step(), {})

    @conforms("controls.prefetch-lists")
    def test_prefetch_lists(self) -> None:
        drive = self.drive(LAYERS, through=FullyShard())
        layers, before_compute = drive.model.layers, []
        layers[0].set_modules_to_forward_prefetch([layers[2], layers[1]])
        layers[3].set_modules_to_backward_prefetch([layers[0], layers[2], layers[1]])

        def note(*_: object) -> None:
            before_compute.append(gathered(self.collectives_so_far()))

        layers[0].register_forward_pre_hook(note)
        layers[3].register_forward_pre_hook(lambda layer, _: layer.weight.register_hook(note) and None)
        drive.train(1)
        self.assertEqual(before_compute, [[0, 2, 1], [0, 2, 1, 3, 3, 0, 2, 1]])

    @conforms("controls.unshard-in-backward")
    def test_embedding_is_not_gathered_in_backward(self) -> None:
        counts = []
        for unshards in (True, False):
            trial = self.start(partial(TiedLM, False), units=["embedding", "blocks.0"], through=FullyShard())
            trial.model.embedding.set_unshard_in_backward(unshards)
            with self.collectives() as seen:
                trial.accumulate()
            counts.append(len(gathered(seen)))
            trial.step()
            trial.train(1)
        self.assertEqual(counts[0] - counts[1], 1)


class TestReductions(FSDPTest):
    world_size = 4

    @grid(dtype=(torch.float32, torch.bfloat16))
    @conforms("controls.deferred-all-reduce")
    def test_replicas_sum_in_the_last_microbatch(self, dtype: torch.dtype) -> None:
        precision = Precision(None if dtype == torch.float32 else dtype)
        trial = self.start(LAYERS, through=FullyShard(), replicas=2, precision=precision)
        for _ in range(2):
            sent = []
            for last in (False, False, True):
                trial.model.set_requires_all_reduce(last)
                with self.collectives() as seen:
                    trial.accumulate(last=last)
                sent.append(any(c.ranks in ((0, 2), (1, 3)) and "float" in c.dtype for c in seen))
            self.assertEqual(sent, [False, False, True])
            trial.step()
        trial.check_weights()

    @grid(
        [{"world_size": 1}, {}, *({"replicas": count} for count in (1, 2, 4))],
        dtype=(torch.float32, torch.float16, torch.bfloat16),
        sums=(False, True),
    )
    @conforms("controls.divide-factor")
    def test_divide_factor(self, dtype: torch.dtype, sums: bool, replicas: int | None = None) -> None:
        def configure(factor: float, unit: Any) -> None:
            unit.set_gradient_divide_factor(factor)
            unit.set_force_sum_reduction_for_comms(sums)

        for factor in (0.5, 2.0, 4.0, 16.0):
            drive = self.drive(
                Summed,
                through=on_each_unit(partial(configure, factor)),
                replicas=replicas,
                precision=Precision(dtype),
                optimizer=UNIT_SGD,
            )
            drive.train(1, weight=PerRank(lambda place: 2.0**place))
            drive.check_all_weights_equal(-(2**self.world_size - 1) / factor)

    @conforms("controls.divide-factor")
    def test_older_name_of_the_divide_factor(self) -> None:
        through = on_each_unit(lambda unit: unit.set_reduce_scatter_divide_factor(8.0))
        drive = self.drive(Summed, through=through, optimizer=UNIT_SGD)
        drive.train(1)
        drive.check_all_weights_equal(-0.5)

    @conforms("controls.deferred-all-reduce")
    def test_all_reduce_is_off_for_one_unit(self) -> None:
        drive, counts = self.drive(MLP, through=FullyShard(), replicas=2), []
        for required in (True, False):
            drive.model.set_requires_all_reduce(required, recurse=False)
            with self.collectives() as seen:
                drive.accumulate(last=False)
            counts.append(sum(c.ranks in ((0, 2), (1, 3)) and "float" in c.dtype for c in seen))
        self.assertEqual(counts, [4, 3])

    @grid(recurse=(False, True), world_size=(2,))
    @conforms("controls.unused")
    @needs_api("FSDPModule.set_reduce_scatter_unused_params")
    def test_zeros_only_where_they_were_asked_for(self, recurse: bool) -> None:
        """An engine may give zeros without being asked. Then `recurse=False` must only change nothing."""

        def have_gradients() -> list[bool]:
            drive.accumulate()
            found = [expert.up.weight.grad is not None for expert in drive.model.mixture.experts]
            drive.model.zero_grad()
            return found

        drive = self.drive(Experts, through=FullyShard())
        drive.model.mixture.experts[2].requires_grad_(False)
        unasked = have_gradients()[1]
        drive.model.set_reduce_scatter_unused_params(True, recurse=recurse)
        self.assertEqual(have_gradients(), [True, recurse or unasked, False])

    @conforms("controls.unused")
    @needs_api("FSDPModule.set_reduce_scatter_unused_params")
    def test_unused_parameters(self) -> None:
        through = FullyShard(configure=lambda model: model.set_reduce_scatter_unused_params(True))
        trial = self.start(partial(Experts, (5, 9, 13)), through=through, optimizer=PLAIN_SGD)
        trial.accumulate(expert=PerRank(lambda place: place % 2))
        self.assertEqual(len(trial.gradients()), len(trial.parameter_bytes))
        trial.step()
        trial.train(2, expert=PerRank(lambda place: place % 3))

    @conforms("controls.unused")
    @needs_api("FSDPModule.set_reduce_scatter_unused_params")
    def test_zeros_take_no_further_reductions(self) -> None:
        drive, counts = self.drive(MLP, through=FullyShard()), []
        for zeros in (False, True):
            drive.model.set_reduce_scatter_unused_params(zeros)
            with self.collectives() as seen:
                drive.train(1)
            counts.append(sum(c.scatters_sums for c in seen))
        self.assertEqual(counts[1], counts[0])
