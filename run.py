"""Runs tox environments with nothing installed but Python.

python run.py conformance [pytest options]
python run.py tests,lint,types
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TOOLS = ROOT / ".tox" / "tox-itself"
PYTHON = TOOLS / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def main(arguments: list[str]) -> int:
    if not arguments or arguments[0].startswith("-"):
        print(
            f"{__doc__}\nEnvironments: tests, extended, lint, types, wheel, conformance, bench",
            file=sys.stderr,
        )
        return 2
    ready = TOOLS / "ready"
    if not (ready.exists() and PYTHON.exists()):
        venv.create(TOOLS, clear=True, with_pip=True)
        if failed := subprocess.call([PYTHON, "-m", "pip", "install", "--quiet", "tox>=4.20,<5"]):
            return failed
        ready.touch()
    environments, *rest = arguments
    return subprocess.call([PYTHON, "-m", "tox", "run", "-e", environments, "--", *rest], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
