"""The journal, and the files that are derived from it."""
