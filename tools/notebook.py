"""Write the lesson, docs/diffusion.md, again as the notebook docs/diffusion.ipynb. A test holds the two equal.

python tools/notebook.py
"""

import json
import re
from pathlib import Path
from typing import Any

DOCS = Path(__file__).resolve().parents[1] / "docs"
CODE: dict[str, Any] = {"cell_type": "code", "execution_count": None, "outputs": []}
SET_UP = """\
# In a clone this finds the code. Anywhere else, such as on Colab, it fetches it from the address that you give.
import os, subprocess, sys

REPOSITORY = ""  # the address that you would give to `git clone`
if os.path.exists("../dolfin.py"):
    os.chdir("..")
if not os.path.exists("dolfin.py"):
    if not os.path.exists("minlayout"):
        address = REPOSITORY or input("The repository's address: ")
        subprocess.run(["git", "clone", "--", address, "minlayout"], check=True)
    os.chdir("minlayout")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "-r", "requirements.txt"], check=True)
sys.path.insert(0, os.getcwd())"""


def notebook(page: str) -> str:
    """Each Python block of the page becomes a cell that runs, and all between them a cell of text."""
    cells: list[dict[str, Any]] = []
    for i, text in enumerate(["", SET_UP, *re.split(r"```python\n(.*?)```", page, flags=re.DOTALL)]):
        if text.strip():
            kind = CODE if i % 2 else {"cell_type": "markdown"}
            cells.append({**kind, "id": f"cell-{i}", "metadata": {}, "source": text.strip().splitlines(keepends=True)})
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    return json.dumps({"cells": cells, "metadata": kernel, "nbformat": 4, "nbformat_minor": 5}, indent=1) + "\n"


def main() -> None:
    (DOCS / "diffusion.ipynb").write_text(notebook((DOCS / "diffusion.md").read_text("utf-8")), "utf-8")
    print("Wrote docs/diffusion.ipynb")


if __name__ == "__main__":
    main()
