"""The entry point that pip makes the `plait` command from.

The program itself stays inside the package, from where it finds a wheel's own libraries. This
module lies beside the package, so that starting it does not import plait.
"""

import os
import sys


def main() -> None:
    program = os.path.join(os.path.dirname(__file__), "plait", "bin", "plait")
    try:
        os.execve(program, [program, *sys.argv[1:]], os.environ | {"PLAIT_PYTHON": sys.executable})
    except OSError as error:
        sys.exit(f"plait: cannot run {program}: {error.strerror}; reinstall plait")
