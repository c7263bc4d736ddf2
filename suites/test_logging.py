"""The log of `fully_shard`, in processes that have only the rendezvous variables."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import nn

from fsdp_conformance import FSDPTest, allow_time, conforms, fresh_process

MARKER = re.compile(r"FSDP::(?:root_pre_forward|root_post_backward|(?:pre|post)_(?:forward|backward) \(\d\))")
#: Chains in which each marker must come before the next. A unit's `post_backward` can be late.
CAUSAL_CHAINS = (
    (
        *("root_pre_forward", "pre_forward (0)", "post_forward (0)", "pre_forward (1)", "post_forward (1)"),
        *("pre_backward (1)", "pre_backward (0)", "root_post_backward"),
    ),
    ("pre_backward (1)", "post_backward (1)"),
    ("pre_backward (0)", "post_backward (0)"),
)


@contextmanager
def printed_lines() -> Iterator[list[str]]:
    """Whatever reaches the process's stdout or stderr, by any route."""
    lines: list[str] = []
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        try:
            for descriptor in originals:
                os.dup2(file.fileno(), descriptor)
            yield lines
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            for descriptor, original in originals.items():
                os.dup2(original, descriptor)
                os.close(original)
        file.seek(0)
        lines += file


class TestLogging(FSDPTest):
    def log_of_one_step(self) -> str:
        with printed_lines() as lines:
            model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
            for module in (*model, model):
                self.api.fully_shard(module)
            model(torch.ones(2, 4, device=self.device)).sum().backward()
        self.assertEqual(torch.distributed.get_world_size(), self.world_size)
        return "".join(lines)

    @allow_time(2)
    @fresh_process(log_switch=True)
    @conforms("logging.markers")
    def test_markers_in_causal_order(self) -> None:
        markers = [marker.removeprefix("FSDP::") for marker in MARKER.findall(self.log_of_one_step())]
        self.assertEqual(set(markers), {marker for chain in CAUSAL_CHAINS for marker in chain})
        for chain in CAUSAL_CHAINS:
            for earlier, later in pairwise(chain):
                self.assertLess(
                    markers.index(earlier), markers.index(later), f"{earlier} is due before {later}"
                )

    @fresh_process()
    @conforms("logging.silent")
    def test_nothing_with_the_switch_off(self) -> None:
        self.assertNotIn("FSDP::", self.log_of_one_step())
