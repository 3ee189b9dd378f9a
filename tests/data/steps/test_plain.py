"""Training in plain Python, for a cell with no framework. It calls the record as a hook would."""

import math
import os
import sys

import optax
from mpi4py import MPI

comm = MPI.COMM_WORLD
# The agent has another name in a cell.
(endings,) = [module for name, module in sys.modules.items() if name.endswith("verify.endings")]
(record,) = [function.__self__ for function in endings.after_each_test]
Reading = sys.modules[type(record).__module__].Reading


class Mean:
    """Learns the mean of the numbers 0 to 11, of which each rank has a share."""

    framework = "Python"
    is_distributed = False

    def __init__(self):
        self.weight = 1.0
        self.described = [record.describe("weight", [], None)]

    def read(self):
        return Reading([hash(self.weight)], abs(self.weight), [self.weight])

    def sample_checksums(self):
        return [hash(self.weight)]

    def have_changed(self):
        return False

    def train(self, reduce, rate=0.1):
        series = record.begin("SGD", self)
        batch = range(comm.rank, 12, comm.size)
        for _ in range(3):
            gradient = reduce(self.weight - sum(batch) / len(batch))
            self.weight -= rate * gradient
            figures = {"gradient_norm": math.fabs(gradient), "batch": sum(batch)}
            series.after_step(figures.copy)


def average(gradient):
    return comm.allreduce(gradient) / comm.size


def test_averaged():
    Mean().train(average)


def test_local():
    Mean().train(float)


def test_summed():
    Mean().train(comm.allreduce)


def test_rate_of_the_cell():
    Mean().train(average, float(os.environ["RATE"]))


def test_unseen_on_the_last_rank():
    Mean().train(average)
    if comm.rank == 1:
        optax.apply_updates()
