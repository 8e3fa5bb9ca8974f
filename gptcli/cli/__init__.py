"""The command line: the only code that prints or knows Typer.

Commands import the library inside their functions, so that help and completion answer at once.
"""

import time

STARTED = time.monotonic()  # `--time` covers the whole command, imports included
