"""Errors that are shown to the user as one message, without a traceback."""


class InputError(ValueError):
    """A file, flag or argument is wrong. The message names the cause and the fix."""


class RunError(RuntimeError):
    """The machine or the cluster cannot go on with a valid job."""
