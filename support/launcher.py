"""The installed `fis` command."""

import runpy
import sys

COMMANDS = "train", "evaluate", "predict", "export", "court"
TOOLS = "look", "soup", "ablate", "bench"
PACKAGE = __name__.removesuffix("support.launcher")  # with its dot; empty in a clone


def module_of(command: str) -> str:
    """The name to run with `python -m`."""
    return PACKAGE + (command if command in COMMANDS else f"tools.{command}")


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else ""
    if command not in COMMANDS + TOOLS:
        print(f"usage: fis {'|'.join(COMMANDS + TOOLS)} [options]; each takes --help")
        sys.exit(0 if command in ("-h", "--help") else 2)
    sys.argv[:2] = [f"fis {command}"]
    runpy.run_module(module_of(command), run_name="__main__")
