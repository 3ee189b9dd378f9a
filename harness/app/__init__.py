"""What each command does, given its parsed options. Nothing here knows of click."""
