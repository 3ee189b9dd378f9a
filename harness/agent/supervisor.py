"""Runs one attempt, and streams what happens in it to the harness as events on stdout."""

from __future__ import annotations

import json
import os
import select
import signal
import subprocess
import sys
from functools import partial
from typing import Any

from . import layout
from .clock import WatchClock
from .coordinator.watchdog import EXITED, Halt, Watchdog
from .launchers import launch_command, launch_environment
from .node.output import BoundedOutput
from .node.processes import (
    StartError,
    adopt_orphans,
    kill_descendants,
    oom_kills,
    start_process,
    start_service,
)
from .node.switchboard import Caller, Switchboard
from .node.workspace import stale_packages, unshadow_installed_packages
from .spec import AttemptSpec
from .stacks import take_stacks
from .wrappers import has_started

_POLL_SECONDS = 0.02
# Keepers that the launcher stopped on its way out may still have something to say.
_LAUNCHER_AFTERMATH_SECONDS = 0.3


def _answer(caller: Caller) -> None:
    """What it does next may get us killed, so all that we know goes out first."""
    sys.stdout.flush()
    caller.let_go()


class Supervisor:
    def __init__(self, spec: AttemptSpec) -> None:
        self._spec, self._clock = spec, WatchClock()
        self._command = launch_command(spec)
        self._watchdog = Watchdog(spec, self._clock.now())
        self._board = Switchboard(self._on_event, self._on_hang_up)
        self._waiting: dict[int, Caller] = {}
        self._oom_kills = {slot.number: oom_kills() for slot in self._watchdog.slots}
        self._outputs: dict[int | None, BoundedOutput] = {}
        for slot in self._watchdog.slots:
            os.mkfifo(layout.output_pipe(slot.number))
            # Opened for writing too, so that it never reads as ended.
            self._capture(slot.number, os.open(layout.output_pipe(slot.number), os.O_RDWR))
        readable, self._launcher_output = os.pipe()
        self._capture(None, readable)

    def run(self) -> None:
        if self._spec.pinned is not None and (stale := stale_packages(self._spec.pinned)):
            self._emit("stale", packages=stale)
        unshadow_installed_packages()
        environment = launch_environment(self._spec)
        environment[layout.SOCKET_VARIABLE] = self._board.address
        try:
            for command, port in self._spec.services:
                start_service(command, port, environment, self._launcher_output, self._pause)
            launcher = start_process(self._command, environment, self._launcher_output)
        except StartError as error:
            self._close_sections()
            self._emit("halt", cause="launcher", slots=[], seconds=0, detail=str(error))
        else:
            self._watch(launcher)
        self._close_sections()
        self._emit("end")

    def _watch(self, launcher: subprocess.Popen[bytes]) -> None:
        watchdog = self._watchdog
        for slot in watchdog.slots:
            slot.since = self._clock.now()
        while not watchdog.gave_up:
            self._pause()
            self._release()
            if halt := watchdog.check(self._clock.now()):
                self._halt(halt)
            elif launcher.poll() is not None:
                self._after_launcher(launcher.returncode)
                return

    def _after_launcher(self, status: int) -> None:
        slots = self._watchdog.slots
        deadline = self._clock.now() + _LAUNCHER_AFTERMATH_SECONDS
        while self._clock.now() < deadline and any(slot.phase != EXITED for slot in slots):
            self._pause()
        if any(slot.died_at is not None for slot in slots):
            self._halt(Halt("crash", slots))
        elif status or any(slot.phase != EXITED for slot in slots):
            name = os.path.basename(self._command[0])
            self._halt(Halt("launcher", slots), detail=f"{name} exited with code {status}")

    def _pause(self) -> None:
        sys.stdout.flush()
        self._board.poll(_POLL_SECONDS)
        if _harness_is_gone():
            raise SystemExit(1)

    def _release(self) -> None:
        released = self._watchdog.release(self._clock.now())
        kills = oom_kills() if released else 0
        for slot in released:
            self._outputs[slot.number].close_section()
            self._oom_kills[slot.number] = kills
            self._emit("start", slot=slot.number, test=slot.next_test)
        for slot in released:
            _answer(self._waiting.pop(slot.number))

    def _halt(self, halt: Halt, detail: str = "") -> None:
        stuck = [slot.number for slot in halt.slots if slot.phase != EXITED]
        stacks = {} if halt.cause in ("diverged", "mismatch") else take_stacks(stuck)
        self._close_sections()
        slots = [
            {"slot": slot.number, "phase": slot.phase, "stack": stacks.get(slot.number, "")}
            for slot in halt.slots
        ]
        self._emit("halt", cause=halt.cause, slots=slots, seconds=halt.seconds, detail=detail)
        self._watchdog.abandon(halt, self._clock.now())

    def _on_event(self, caller: Caller, event: dict[str, Any]) -> None:
        number, kind = event["slot"], event["kind"]
        if self._watchdog.slots[number].phase == EXITED:
            return
        self._outputs[number].drain()
        if kind == "exit":
            event["started"] = has_started(self._spec, number)
            event["clean"] = self._watchdog.is_clean_exit(event)
            killed = event["status"] in (-signal.SIGKILL, 128 + signal.SIGKILL, None)
            event["out_of_memory"] = killed and oom_kills() > self._oom_kills[number]
        self._watchdog.observe(event, self._clock.now())
        self._emit(**event)
        if kind == "launched" and self._spec.script:
            self._emit("start", slot=number, test=self._spec.script_name)
        if kind == "ready":
            self._waiting[number] = caller
        elif kind != "exit" or event["clean"]:
            _answer(caller)

    def _on_hang_up(self, caller: Caller) -> None:
        if caller.slot is None:
            return
        if caller.is_keeper:
            lost = {"kind": "exit", "slot": caller.slot, "status": None, "by_launcher": False}
            self._on_event(caller, lost)
        else:
            self._watchdog.forgive(caller.slot)

    def _capture(self, slot: int | None, descriptor: int) -> None:
        self._outputs[slot] = BoundedOutput(descriptor, partial(self._emit_output, slot))
        self._board.watch(self._outputs[slot])

    def _close_sections(self) -> None:
        for output in self._outputs.values():
            output.close_section()

    def _emit_output(self, slot: int | None, text: str) -> None:
        self._emit("output", slot=slot, text=text)

    def _emit(self, kind: str, **fields: object) -> None:
        event = {"kind": kind, "time": round(self._clock.now(), 4), **fields}
        sys.stdout.write(f"{layout.EVENT_PREFIX}{json.dumps(event)}\n")


def _harness_is_gone() -> bool:
    """Our stdin hangs up when the harness dies, so a killed harness leaves no ranks behind."""
    poller = select.poll()
    poller.register(sys.stdin, 0)
    return bool(poller.poll(0))


def main(_arguments: list[str]) -> int:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # An image may set PYTHONUNBUFFERED, under which a short write loses the rest of an event.
    sys.stdout = os.fdopen(sys.stdout.fileno(), "w", closefd=False)
    adopt_orphans()
    os.makedirs(layout.in_root(layout.SCRATCH_FOLDER), exist_ok=True)
    os.makedirs(layout.in_root(layout.TESTS_FOLDER), exist_ok=True)
    os.chdir(layout.in_root(layout.TESTS_FOLDER))
    try:
        Supervisor(AttemptSpec.load()).run()
        sys.stdout.flush()
    finally:
        kill_descendants()
    return 0
