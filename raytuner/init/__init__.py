"""`raytuner init`: from a training command or a launch script to a job file."""
