"""What the processes in the tests of `forking` run."""

import gc
import os
from multiprocessing.connection import Connection

IMPORTER = os.getpid()


def main(descriptors):
    """Say who this is, then exit with the code that is sent."""
    connection = Connection(*descriptors)
    connection.send({"pid": os.getpid(), "importer": IMPORTER, "collects": gc.isenabled()})
    os._exit(connection.recv())
