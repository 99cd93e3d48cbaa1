"""The `askmesh` program, and `python -m askmesh`. Start-up is most of a short command's time."""

import gc
import os
import sys


def main() -> None:
    if os.name != "posix":
        sys.exit("askmesh needs Linux. On Windows, run it under WSL.")
    gc.disable()  # imports make no garbage; a command turns collection on as it starts
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # or it searches every package for one
    from askmesh.cli.main import run

    sys.exit(run(sys.argv[1:]))


if __name__ == "__main__":
    main()
