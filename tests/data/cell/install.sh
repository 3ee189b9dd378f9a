#!/bin/sh
# The smallest cell with real ranks. REQUIREMENTS is a list of words.
# shellcheck disable=SC2086
exec uv pip install --quiet --compile-bytecode $REQUIREMENTS
