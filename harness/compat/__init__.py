"""Which versions work together. The rules are data, in rules.toml."""
