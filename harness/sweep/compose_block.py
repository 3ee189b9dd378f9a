"""A sweep's cell as a Compose service, to paste into the matrix."""

from collections.abc import Mapping

import yaml

from harness.config.cell import Cell


def compose_block(cell: Cell, base: Cell) -> str:
    service: dict[str, object] = {"extends": base.name}
    if args := _changed(cell.args, base.args):
        service["build"] = {"args": args}
    if environment := _changed(cell.environment, base.environment):
        service["environment"] = environment
    lines = yaml.safe_dump({cell.name: service}, sort_keys=False, width=1 << 20).splitlines()
    if cell.ranks:
        lines.insert(0, f"# Compose cannot set the ranks. Run this cell with --ranks {cell.ranks}.")
    return "".join(f"  {line}\n" for line in lines)


def _changed(values: Mapping[str, str], base: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value.replace("$", "$$") for name, value in values.items() if base.get(name) != value
    }
