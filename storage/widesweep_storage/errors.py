"""What can go wrong with a store."""


class StoreError(ValueError):
    """The request does not fit the store. Nothing was changed."""


class StoreUnavailable(OSError):
    """The disk or the server refused, or did not answer. What was committed is safe."""


class Damaged(Exception):
    """A file's content does not match the hash in its name."""
