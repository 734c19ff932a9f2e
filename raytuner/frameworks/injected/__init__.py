"""Modules that run inside the user's trainer. raytuner only copies their text, and never imports them."""
