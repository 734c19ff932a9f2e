"""What trials measure: the metric, each trial's outcome, and the history that ranks them."""
