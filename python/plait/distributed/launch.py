"""`python -m plait.distributed.launch` is `plait launch` with this interpreter for the ranks."""

import os
import shutil
import sys
import sysconfig
from typing import NoReturn


def main() -> NoReturn:
    """Becomes the `plait` program that was installed with this package."""
    folders = [
        sysconfig.get_path("scripts"),
        sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user")),
        *os.get_exec_path(),
    ]
    command = shutil.which("plait", path=os.pathsep.join(folders))
    if command is None:
        sys.exit(f"plait: the `plait` command is not in {folders[0]} or on PATH; reinstall plait")
    os.execv(command, [command, "launch", "--python", sys.executable, *sys.argv[1:]])


if __name__ == "__main__":
    main()
