"""Makes the tables of the results page and the speed page.

    python studies/measure.py                     # lists them
    python studies/measure.py FOLDER TABLE ...    # writes each to nbs/guides/measured/TABLE.csv

FOLDER holds the data sets that a table needs, which the first lines of its script name. Models and runs are kept in
FOLDER/work, so a command that was stopped goes on.
"""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path

import pandas as pd

MEASURED = Path(__file__).resolve().parents[1] / "nbs" / "guides" / "measured"
SCRIPTS = [
    "repairs",
    "baselines",
    "marks",
    "audits",
    "paper",
    "localizing",
    "planted_audits",
    "planted_repairs",
    "cleaning_suite",
    "tracing",
    "growth",
]


def all_tables() -> dict[str, Callable]:
    "By name, the function of each table. It takes the folder, and gives rows."
    tables = {}
    for script in SCRIPTS:
        for make in importlib.import_module(script).TABLES:
            tables[f"{script}/{make.__name__}"] = make
    return tables


def write_csv(path: Path, table: pd.DataFrame) -> None:
    "Write the file whole or not at all."
    path.parent.mkdir(exist_ok=True)
    unfinished = path.with_suffix(".part")
    table.to_csv(unfinished, index=False)
    unfinished.replace(path)


def main(arguments: list[str]) -> None:
    tables = all_tables()
    names = arguments[1:]
    if not names or not set(names) <= set(tables):
        print(__doc__)
        for name, make in tables.items():
            print(f"{name:28}{make.__doc__.splitlines()[0]}")
        sys.exit(2 if arguments else 0)
    for name in names:
        rows = tables[name](Path(arguments[0]).resolve())
        path = MEASURED / f"{name}.csv"
        write_csv(path, pd.DataFrame(rows).round(4))
        print("Wrote", path, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
