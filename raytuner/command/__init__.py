"""A training command: how it is parsed, edited for one layout, and rendered."""
