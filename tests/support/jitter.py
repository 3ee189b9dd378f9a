"""Hold up a project's processes at random, as a busy machine does, to bring out races."""

import os
import random
import threading
from contextlib import contextmanager, suppress

import psutil

LONGEST_DELAY = 0.3


@contextmanager
def jittering(project, seed):
    done = threading.Event()
    thread = threading.Thread(target=_jitter, args=(project, random.Random(seed), done))
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _jitter(project, chance, done):
    while not done.wait(0.01):
        if processes := project.processes():
            hindrance = chance.choice([_stopped, _outranked])
            with suppress(psutil.Error, ProcessLookupError), hindrance(chance.choice(processes)):
                done.wait(chance.uniform(0, LONGEST_DELAY))


@contextmanager
def _stopped(process):
    process.suspend()
    yield
    process.resume()


@contextmanager
def _outranked(process):
    """Whoever it wakes runs before it does, which opens gaps too short for a stop to hit."""
    os.sched_setscheduler(process.pid, os.SCHED_IDLE, os.sched_param(0))
    yield
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error, ProcessLookupError):
            for thread in member.threads():
                os.sched_setscheduler(thread.id, os.SCHED_OTHER, os.sched_param(0))
