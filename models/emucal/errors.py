"""The two ways in which emucal tells a user that something is wrong."""


class InputError(ValueError):
    """Input that cannot be used. The message is one line, and names the cause."""


class EmucalWarning(UserWarning):
    """A result that needs attention before it is trusted."""
