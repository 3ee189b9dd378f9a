"""Find and open the project that a command is about."""

import os
from pathlib import Path

import click

from harness.cli.output import warn
from harness.config.project import DEFAULT_CONFIG, Project, load_bare_compose, load_project
from harness.plan.jobs import Plan
from harness.util.errors import ConfigError


def config_path(config: Path | None) -> Path:
    """--config may also stand before the command."""
    before = click.get_current_context().find_root().params.get("config")
    return config or Path(before or DEFAULT_CONFIG)


def open_project(config: Path | None, compose: Path | None = None) -> Project:
    if compose and config:
        raise click.UsageError("Give -f or --config, not both.")
    if compose:
        project = load_bare_compose(compose, os.environ)
    else:
        project = load_project(config_path(config), os.environ)
    warn(project.warnings)
    return project


def config_words(config: Path | None) -> list[str]:
    return [] if config_path(config) == DEFAULT_CONFIG else ["--config", str(config_path(config))]


def refuse_unhonoured(plan: Plan) -> None:
    """Refuse a plan with a Compose key or a sweep's axis that would have no effect."""
    remedy = "To run without such a key, add it to `ignore_compose_keys` in harness.toml."
    keys = plan.unhonoured()
    if problems := [*plan.unused_axes(), *keys, *([remedy] if keys else [])]:
        raise ConfigError("\n".join(problems))
