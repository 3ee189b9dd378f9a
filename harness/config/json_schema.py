"""Generate the JSON Schema of harness.toml, for editors. `make schema` runs this."""

import json
import sys
from pathlib import Path

from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from harness.config.fields import JsonSchema
from harness.config.settings import Settings

_DESCRIPTION = (
    "The suites, sweeps and known failures of a project. `harness list` checks more than this "
    "schema can: which keys go together, conditions, shell syntax, and names that refer to others."
)


class _ForToml(GenerateJsonSchema):
    """Leaves out null, which TOML lacks, and titles that only repeat a key."""

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchema:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchema:
        if schema.get("default") is None:
            return self.generate_inner(schema["schema"])
        return super().default_schema(schema)

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchema:
        """Refuse a bad key. pydantic's `patternProperties` would leave its value unchecked."""
        return {
            "type": "object",
            "propertyNames": self.generate_inner(schema["keys_schema"]),
            "additionalProperties": self.generate_inner(schema["values_schema"]),
        }

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def schema_text() -> str:
    """Return the content of harness.schema.json."""
    schema = {
        "$schema": _ForToml.schema_dialect,
        **Settings.model_json_schema(schema_generator=_ForToml),
        "title": "harness.toml",
        "description": _DESCRIPTION,
    }
    return json.dumps(schema, indent=2) + "\n"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(schema_text(), encoding="utf-8")
