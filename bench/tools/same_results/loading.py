"""Loading one version of a method in a new process. Nothing here imports `methods`, whose files it may replace."""

from bench.core.errors import BadInput
from bench.plugins.importer import load
from bench.plugins.sources import UserCode


def load_version(source: UserCode) -> str | None:
    """Import the code ahead of the files on disk, and return the cause if that fails."""
    try:
        load(source)
    except BadInput as error:
        return str(error)
    return None
