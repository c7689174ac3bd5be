"""Data sets by name, users' files, and scoring."""
