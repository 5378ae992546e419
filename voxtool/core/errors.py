"""Every error that voxtool raises on purpose. A message gives the cause, then the remedy."""


class VoxtoolError(Exception):
    """Base class. Subclasses take just a message, so they pickle between processes."""


class OptionError(VoxtoolError, ValueError):
    """An argument, flag or configuration is wrong whatever the data. The command exits with 2."""


class DataError(VoxtoolError, ValueError):
    """The input's values or shape are wrong, or do not suit the options."""


class LimitError(VoxtoolError):
    """The work exceeds a documented limit, or does not fit in memory or on disk."""


class FileError(VoxtoolError):
    """A file cannot be read or written."""


class DeviceError(VoxtoolError):
    """The requested GPU cannot be used."""


class MissingExtraError(VoxtoolError, ImportError):
    """An optional dependency is not installed."""


def with_remedy(error: DataError, remedy: str) -> DataError:
    """`error`'s cause with another remedy, for a caller that lacks the options which its own names."""
    return DataError(f"{str(error).splitlines()[0]}\n{remedy}")


def first_line(error: BaseException) -> str:
    """The cause that another library's error gives, ready to go inside a sentence."""
    return next((line.strip().rstrip(".") for line in str(error).splitlines() if line.strip()), "")


def gpu_failure(error: BaseException) -> VoxtoolError | None:
    """What to raise in place of `error`, if it comes from CuPy or from CUDA through it."""
    if not type(error).__module__.startswith("cupy"):
        return None
    cause = first_line(error)
    if "out of memory" in cause:  # Outside the pool: a context, a kernel's code or page-locked memory.
        return LimitError(f"The GPU is full: {cause}.\nFree it of other work, or use --device cpu.")
    return DeviceError(f"The GPU failed: {cause}.\nRun `voxtool doctor`, or use --device cpu.")
