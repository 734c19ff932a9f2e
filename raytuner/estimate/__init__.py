"""What a layout should need and take, from physics and from the trials so far."""
