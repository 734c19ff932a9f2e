"""What only the jobs of Paddle's auto_tuner need: its modes, run_cmd, patterns, flags and history files."""
