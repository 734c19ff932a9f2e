"""Puts the lower floors together for one job. The public `load_job`, `Search` and `read_log` are defined here."""
