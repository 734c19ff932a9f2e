"""Runs a trial's processes on one machine and watches its GPUs. It needs no Ray."""
