"""The installed `fis` command. It runs a script by its path, so that the script finds its siblings as in a checkout."""

import runpy
import sys
from pathlib import Path

COMMANDS = "train", "evaluate", "predict", "export", "court", "look", "soup", "ablate", "bench"


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else None
    if command not in COMMANDS:
        print(f"usage: fis {'|'.join(COMMANDS)} [options]; each takes --help")
        sys.exit(0 if command in ("-h", "--help") else 2)
    folder = Path(__file__).parent
    sys.path.insert(0, str(folder))
    del sys.argv[1]
    runpy.run_path(str(folder / f"{command}.py"), run_name="__main__")
