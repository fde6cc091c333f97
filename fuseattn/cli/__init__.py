"""The command line. Nothing imports torch until the arguments have been read."""

import sys
from pathlib import PurePath


def started_as_command() -> bool:
    """Whether this process is `fuseattn ...` or `python -m fuseattn ...`, while it imports the package."""
    if sys.argv[:1] == ["-m"]:  # as Python has it until the module is found
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "fuseattn"
    return bool(sys.argv) and PurePath(sys.argv[0]).name in ("fuseattn", "fuseattn.exe")
