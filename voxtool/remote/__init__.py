"""Files that are not on this machine's disks: URLs, through fsspec, and Python's file objects.

Readers and writers work on local files. An object is downloaded whole before it is read, and uploaded whole
after it has been written.
"""
