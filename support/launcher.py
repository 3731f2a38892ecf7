"""The installed `fis` command."""

import runpy
import sys
from pathlib import Path

COMMANDS = "train", "evaluate", "predict", "export", "court"
TOOLS = "look", "soup", "ablate", "bench"
ROOT = Path(__file__).parent.parent
IN_CLONE = (ROOT / "pyproject.toml").exists()  # as with `pip install -e`, where names stay bare
PACKAGE = "" if IN_CLONE else "fastinstshadow."


def python_line(command: str) -> list[str]:
    """What starts a command in another process, from any working folder."""
    return [sys.executable, "-P", __file__, command]


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else ""
    if command not in (*COMMANDS, *TOOLS, "knock_out"):
        print(f"usage: fis {'|'.join(COMMANDS + TOOLS)} [options]; each takes --help")
        sys.exit(0 if command in ("-h", "--help") else 2)
    sys.argv[:2] = [f"fis {command}"]
    if IN_CLONE:
        sys.path.insert(0, str(ROOT))
    module = command if command in COMMANDS else f"tools.{command}"
    runpy.run_module(PACKAGE + module, run_name="__main__")


if __name__ == "__main__":
    main()
