"""Tests whose own processes and threads go wrong. A comment marks each line to blame."""

import concurrent.futures
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import warnings

import pytest

FORK = multiprocessing.get_context("fork")
SPAWN = multiprocessing.get_context("spawn")


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], **options)


def raises(number):
    raise ValueError(f"shard {number} is empty")  # raises


def crashes(*_):
    ctypes.string_at(0)  # crashes


def hangs(*_):
    while True:
        time.sleep(9999)  # hangs


def work(rank, fault, barrier):
    if rank == 1:
        fault(rank)
    barrier.wait()


def two_workers(context, fault):
    barrier = context.Barrier(2)
    workers = [context.Process(target=work, args=(rank, fault, barrier)) for rank in (0, 1)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def joined(context, target, *arguments):
    worker = context.Process(target=target, args=arguments)
    worker.start()
    worker.join()
    return worker


def test_called_process_error():
    python("raise KeyError('tolerated')")
    python("raise ValueError(f'{2**9} rows')", check=True, capture_output=True)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_exit_code(method):
    worker = joined(multiprocessing.get_context(method), raises, 3)
    assert worker.exitcode == 0


def test_crash_behind_a_shell():
    status = os.system(f"{sys.executable} -c 'import test_suite; test_suite.crashes()'; exit $?")
    assert status == 0


def test_broken_pool():
    with concurrent.futures.ProcessPoolExecutor(2, FORK) as pool:
        pool.submit(crashes).result()


def test_task_error():
    with FORK.Pool(2) as pool:
        pool.apply(raises, [4])


def test_grandchild():
    code = "import test_suite, sys; sys.exit(test_suite.python('1 / 0').returncode)"
    python(code, check=True)


def test_own_error_after_a_tolerated_grandchild():
    python("import test_suite; test_suite.python('1 / 0'); [][0]", check=True)


def test_unrelated_assertion():
    child = python("raise KeyError('expected')", capture_output=True, text=True)
    assert child.returncode == 1
    assert "other words" in child.stderr


def test_unrelated_program():
    python("raise KeyError('expected')")
    subprocess.run(["false"], check=True)


def test_failure_in_its_own_words():
    if python("raise KeyError('checked')").returncode != 0:
        pytest.fail("the example is broken")


@pytest.mark.parametrize("end", ["stops", "goes on"])
def test_shell_script(tmp_path, end):
    handler = "|| true" if end == "goes on" else ""
    script = tmp_path / "run.sh"
    script.write_text(f"set -e; cd /\n({sys.executable} -c '1 / 0'; echo) {handler}\nexit 1")
    subprocess.run(f"bash {script.name}", shell=True, cwd=tmp_path, check=True)


@pytest.mark.parametrize("shell", ["exec {}", "{} || true; exit 1"], ids=["gone", "goes on"])
def test_python_that_is_not_watched(shell):
    subprocess.run(shell.format(f"{sys.executable} -S -c '[][0]'"), shell=True, check=True)


def test_empty_queue_after_an_expected_failure():
    worker = FORK.Process(target=raises, args=(8,))
    worker.start()
    worker.join()
    assert worker.exitcode == 1
    FORK.Queue().get(timeout=0.01)


def test_empty_queue_of_a_joined_worker():
    worker = FORK.Process(target=raises, args=(9,))
    worker.start()
    worker.join()
    FORK.Queue().get(timeout=0.01)


def test_passes_with_a_dying_child():
    ready = FORK.Event()

    def dies_slowly():
        try:
            raises(7)
        except ValueError:
            try:
                sys.exit(1)
            finally:
                ready.set()
                signal.pause()

    FORK.Process(target=dies_slowly, daemon=True).start()
    ready.wait()


def test_beside_an_earlier_tests_child():
    with subprocess.Popen([sys.executable, "-c", "raise KeyError('new')"]) as child:
        child.wait()
    for worker in multiprocessing.active_children():
        os.kill(worker.pid, signal.SIGUSR1)
        worker.join()
    assert child.returncode == 0


def test_passes_with_a_worker_left():
    FORK.Process(target=hangs, daemon=True).start()


def test_passes_with_dead_children():
    for _ in range(3):
        joined(FORK, raises, 5)


def test_passes_with_a_dead_thread():
    thread = threading.Thread(target=raises, args=[6], name="prefetch")
    thread.start()
    thread.join()


def test_passes_with_a_warning():
    warnings.warn("this is old", FutureWarning, stacklevel=1)


def test_passes_with_a_terminated_child():
    ready = FORK.Event()
    worker = FORK.Process(target=lambda: (ready.set(), signal.pause()))
    worker.start()
    ready.wait()
    worker.terminate()
    worker.join()
    assert worker.exitcode == -signal.SIGTERM


def test_after_a_leftover():
    raise KeyError("own")


def test_hang_of_a_worker():
    with FORK.Pool(1):
        two_workers(SPAWN, hangs)


def test_hang_in_native_code():
    two_workers(FORK, lambda _: ctypes.PyDLL(None).sleep(9999))  # is native


def test_hang_after_a_crash():
    two_workers(FORK, crashes)


def test_hang_of_its_own():
    python("raise KeyError('expected')")
    with FORK.Pool(1):
        hangs()


def test_hang_until_its_own_timeout():
    python("import test_suite; test_suite.hangs()", timeout=2)


def test_hang_in_inline_code():
    subprocess.run([sys.executable, "-c", "import time\ntime.sleep(999)"])  # is inline
