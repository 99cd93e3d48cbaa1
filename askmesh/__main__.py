"""The `askmesh` program, and `python -m askmesh`."""

import gc


def main() -> None:
    gc.disable()  # imports make no garbage; a command turns collection on as it starts
    from askmesh.cli.main import main as run_command

    run_command()


if __name__ == "__main__":
    main()
