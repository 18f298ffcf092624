"""The one error that is the user's to fix."""


class InputError(Exception):
    """A bad spec, file or usage. The message names the file or key, the cause and the remedy."""
