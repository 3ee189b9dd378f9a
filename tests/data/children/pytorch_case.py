"""Rank 1 goes wrong in PyTorch's own kind of test. Its import is slow, so it has this file."""

from test_suite import join_world, train
from torch.testing._internal.common_distributed import MultiProcessTestCase


class TestCase(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def run_with(self, fault):
        join_world(self.rank, self.file_name)
        train(fault)

    def test_raises(self):
        self.run_with("raises")

    def test_crashes(self):
        self.run_with("crashes")

    def test_hangs(self):
        self.run_with("hangs")
