"""Runs one command on one node and reads what happens. Needs no Ray."""
