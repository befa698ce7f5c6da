import os
import sys

# `python -m` puts the working directory first on the path, and it may be someone else's run.
if sys.path[0] == os.getcwd() and not sys.flags.safe_path:  # noqa: PTH109
    del sys.path[0]

from truestep.cli import main

main()
