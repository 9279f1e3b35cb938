"""The exceptions and the warning that firesteel raises itself."""


class FiresteelError(Exception):
    """The base of firesteel's own errors."""


class UnsupportedError(FiresteelError):
    """Part of the program cannot be compiled, and running it in PyTorch is not allowed or not possible."""


class BuildError(FiresteelError):
    """A kernel could not be turned into machine code."""


class LaunchError(FiresteelError):
    """A kernel could not be loaded onto a GPU, or launched there."""


class FormatError(FiresteelError):
    """A file is not a saved program that this firesteel can open."""


class FallbackWarning(UserWarning):
    """A function runs as Python rather than as compiled code."""


def first_line(error: BaseException) -> str:
    """An error's type and the start of its text, to go inside a sentence."""
    return f"{type(error).__name__}: " + str(error).partition("\n")[0].rstrip(".")
