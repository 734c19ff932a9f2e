"""Reads a trainer's output for its speed, its memory and the cause of a failure."""
