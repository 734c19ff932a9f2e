"""Decides which trial runs next and when the search ends. It knows nothing of commands, files or Ray."""
