"""Results for the reports to show, made without starting a process."""

from dataclasses import replace

from harness.agent.process_events import Frame
from harness.results import model, outcomes
from harness.results.training import Parting, Series, Step, Training
from harness.results.verification import Comparison
from harness.verdicts.attempt.halts import Halt, faults_of
from harness.verdicts.attempt.process import Death, Process
from harness.verdicts.attempt.runs import AttemptRuns
from harness.verdicts.job.judging import judge

RANKS = 1024


def hang(ranks=RANKS, odd=511, name="test_a.py::test_hangs"):
    """Judge a timeout in which one rank sleeps, on nodes of eight ranks.

    Together the stacks are longer than an attempt's budget for text.
    """
    outer = [Frame(f"/cell/site-packages/{'deep/' * 40}a.py", n, f"step_{n}") for n in range(40)]
    waits = Frame("test_a.py", 7, "test_hangs", "comm.allreduce(1)")
    sleeps = Frame("test_a.py", 6, "test_hangs", "time.sleep(600)")
    processes = [Process(rank, rank, f"Rank {rank}", name) for rank in range(ranks)]
    stacks = {rank: [[waits, *outer]] for rank in range(ranks)}
    if odd in stacks:
        stacks[odd] = [[sleeps]]
    halt = Halt("timeout", processes, dict.fromkeys(stacks, "testing"), stacks, 60, "", "")
    attempt = AttemptRuns(1)
    for rank, fault in faults_of(halt).items():
        attempt.add_failed(name, processes[rank], [fault], 60)
    runs = [replace(run, node=f"node{run.rank // 8}") for run in attempt.by_test()[name]]
    return judge(name, runs, ranks)


def out_of_memory(ranks, name="test_a.py::test_grows"):
    """Judge a test in which the kernel killed every rank, each on a node of its own."""
    attempt = AttemptRuns(1)
    for rank in range(ranks):
        process = Process(rank, rank, f"Rank {rank}", name, f"node{rank}")
        death = Death(-9, by_launcher=False, out_of_memory=True, started=True, order=rank)
        attempt.add_failed(name, process, [process.fault_of_death(death)], 1)
    return judge(name, attempt.by_test()[name], ranks)


def results_of(*tests):
    return model.Results(1, jobs=(model.JobResult("cell", "suite", "failed", tests=tests),))


def matrix(suites=6):
    """A laptop's run: three cells ran, five need a GPU, and one suite applies to none."""
    tests = (outcomes.Test("a", "passed"), outcomes.Test("b", "known"))
    cells = [f"cpu-tf2.16-keras{n}" for n in range(3)]
    cells += [f"gpu-cuda11.8-cudnn8.6-tf2.1{n}" for n in range(5)]
    jobs = []
    for cell in cells:
        jobs.append(model.JobResult(cell, "torch", "not-applicable", "the cell pins no PyTorch"))
        for suite in (f"dynamic-embedding-{n}" for n in range(suites)):
            if cell.startswith("gpu"):
                jobs.append(model.JobResult(cell, suite, "not-run", "this machine has no GPU"))
            else:
                jobs.append(model.JobResult(cell, suite, "known", tests=tests))
    return model.Results(1, jobs=tuple(jobs))


def steps_of(scale=1, since=1, numbers=(*range(11), 20, 50, 100, 1000)):
    """A falling loss, with the norms scaled from one step on."""
    steps = [Step(0, weight_norm=10)]
    for number in numbers[1:]:
        factor = scale if number >= since else 1
        weight_norm = 10 + factor * number**0.2
        steps.append(
            Step(number, 2 / number**0.5, factor * 3 / number**0.3, weight_norm=weight_norm)
        )
    return tuple(steps)


def trained(cell, ranks=2, odd=None, comparisons=(), test="train.py"):
    """A job of one test that trains. The odd rank parts from the others at step 3."""
    series = tuple(Series(n, steps_of(1.001 if n == odd else 1, 3)) for n in range(ranks))
    parting = None if odd is None else Parting(2, 3, (odd,))
    training = Training(test, 1, "Keras", "Adam", ranks, 100, "float32", (), series, parting)
    verdict = "failed" if parting else "passed"
    tests = (outcomes.Test(test, verdict),)
    part = model.Part(1, "finished", tests=tests, trainings=(training,), comparisons=comparisons)
    checks = (model.Check("verify", "replicas", "broken" if parting else "met", "It saw 9 steps."),)
    return model.JobResult(
        cell, "s", verdict, ranks=ranks, tests=tests, parts=(part,), checks=checks
    )


def compared(check, other, parted_at=None):
    first = range(11)
    outcome = "differs" if parted_at else "agrees"
    steps = steps_of(2 if parted_at else 1, parted_at or 1, first)
    remark = f"It {outcome}."
    comparison = Comparison(check, "train.py", other, outcome, remark, parted_at=parted_at)
    return replace(comparison, steps=steps, other_steps=steps_of(numbers=first))
