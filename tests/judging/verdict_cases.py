import os

import torch.distributed as dist

from fsdp_conformance import Clause, Feature, FSDPTest, Level, conforms, grid, needs_features
from fsdp_conformance.models import Stack

MUST = Clause("own.must", "It trains.", "A sample.")
MAY_REFUSE = Clause("own.refusable", "It trains without biases.", "A sample.", Level.CORRECT_OR_REFUSED)
SHOULD = Clause("own.should", "It had better train.", "A sample.", Level.SHOULD)


class Cases(FSDPTest):
    @conforms(MUST)
    def test_training(self):
        self.start(Stack).train(2)

    @conforms(MAY_REFUSE)
    def test_refusable(self, trigger):
        self.start(lambda: Stack(bias=not trigger)).train(2)

    @conforms(SHOULD)
    def test_advisable(self):
        self.start(Stack).train(2)

    @conforms(SHOULD)
    def test_advisable_crash(self):
        os._exit(3)

    @grid(world_size=[3])
    @conforms(MUST)
    def test_trio(self):
        self.start(Stack).train(1)

    @needs_features(Feature.CLIPPING)
    def test_marked_feature(self):
        self.fail("the feature is not claimed")

    def test_required_feature(self):
        self.require(Feature.NO_SYNC)

    def test_process_id(self):
        print(os.getpid())

    def test_leaves_groups(self):
        self.test_process_id()
        for _ in range(12):
            dist.new_group()
