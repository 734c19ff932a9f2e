"""Learns a training from its command: the framework, the model, the batch and the layout, and where each is said."""
