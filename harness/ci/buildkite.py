"""Cut the steps into uploads that Buildkite accepts. Each ends by uploading the next."""

from collections.abc import Sequence
from typing import Any

import yaml

from harness.ci.steps import Steps
from harness.util.errors import ConfigError

_MAX_JOBS_PER_UPLOAD = 500


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    def ignore_aliases(self, _data: object) -> bool:
        return True

    def represent_text(self, text: str) -> Any:
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def upload_yaml(steps: Steps, part: int, options: Sequence[str]) -> str:
    """`options` are those that make `harness pipeline` generate the same steps again."""
    start = (part - 1) * (_MAX_JOBS_PER_UPLOAD - 1)
    rest = steps.all()[start:]
    if not rest:
        raise ConfigError(f"The pipeline has no part {part}. Leave --part out.")
    if len(rest) > _MAX_JOBS_PER_UPLOAD:
        rest = [*rest[: _MAX_JOBS_PER_UPLOAD - 1], steps.upload(part + 1, options)]
    return str(yaml.dump({"steps": rest}, Dumper=_Dumper, sort_keys=False, width=1 << 20))
