"""Values for every field of a request. A test fails if a field is missing here."""

from pathlib import Path

from model.world import CASES, FILES, GONE, LAST, PRINTER, SLOW

VALUES = {
    "cells": [("a",)],
    "suites": [("unit",)],
    "profiles": [("extra",)],
    "keyword": ["one", "not one", "three", "small", "nothing"],
    "markers": ["slow", "not slow"],
    "tests": [
        (PRINTER,),
        (SLOW, LAST),
        (*FILES,)[:1],
        (*FILES,)[1:],
        (PRINTER, GONE),
        ("large",),
        (CASES[1],),
    ],
    "test_paths": [("tests",)],
    "pytest_args": [("--dtype=fp16",), ("--dtype=fp16",), ("-v",)],
    "ranks": [3],
    "nodes": [2],
    "verify": [("replicas",)],
    "env": [("PRECISION=half",)],
    "sweep": ["s"],
    "refresh": ["token"],
    "config": [Path("tests/../harness.toml")],
    "runtime": ["docker", "venv"],
    "backend": ["slurm", "local"],
    "sources": [(("up", Path("fork")),)],
    "packages": [(("lib", Path("lib.whl")),)],
    "registry": ["registry.example.com/cells"],
    "no_check": [True],
    "no_prune": [True],
    "without_gpus": [True],
    "cold": [True],
    "hash_seed": [7],
    "repeat": [2],
    "after": [(PRINTER,)],
    "strict": [True],
    "max_jobs": [1],
    "history": [Path("named.db")],
    "fail_on": ["new"],
    "measurements": [3],
    "out": [Path("out/other")],
    "exit_first": [True],
    "show_output": [True],
    "pdb": [True],
    "shard": [(1, 2), (2, 2)],
    "split": ["even"],
    "reuse": [True],
    "reuse_store": [Path("passes")],
}
# These decide the most, so more sequences have them.
OFTEN = ("keyword", "tests", "exit_first", "reuse", "fail_on", "pytest_args", "repeat")
# An option that is of no use without another.
NEEDS = {"fail_on": "history", "split": "shard", "reuse_store": "reuse"}
