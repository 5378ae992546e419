"""What the process that forks workers imports for them. The S3 client takes longer than voxtool itself."""

from contextlib import suppress
from importlib import import_module

with suppress(ImportError):
    import_module("s3fs")
