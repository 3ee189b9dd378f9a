"""Build a cell into an image or a virtualenv, and cache it."""
