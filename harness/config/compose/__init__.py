"""Read a Compose file as `docker compose config` does, with no Docker installed."""

from harness.config.compose.reader import ComposeFile, read_compose

__all__ = ["ComposeFile", "read_compose"]
