"""All that needs a GPU: its tests, the benchmark, and the paper's rows at full size. `make gpu` runs this.

Each piece is kept when it ends, and a training every five minutes, so the same command goes on after any stop.
`shortcutloc prepare studies/table5.toml` fetches all that it needs from the network.
"""

import argparse
import signal
import subprocess
import sys
import threading
import tomllib
from itertools import product
from pathlib import Path

import pandas as pd
import torch
from measure import MEASURED, write_csv
from paper import row_of

import shortcutloc as sl

ROOT = Path(__file__).resolve().parents[1]
TOY = {"data": "colored-mnist", "pretrained": False, "size": 32, "limit": 32, "test_limit": 24, "epochs": 1}


def run_tests(work):
    "Run the tests of devices, unless they have passed before. Exits if one fails."
    passed = work / "tests-passed"
    if passed.exists():
        return
    command = [sys.executable, "-m", "pytest", "tests/test_devices.py", "tests/test_gpu.py"]
    if subprocess.run(command, cwd=ROOT).returncode:
        sys.exit("A test failed, so nothing is measured.")
    passed.touch()


def benchmark(work, out, toy):
    "Write `bench.csv`: the trainer against the authors' scheme and literal Algorithm 1. Each case is kept as it ends."
    models = ["small-cnn"] if toy else ["resnet18", "deit-ti"]
    sizes = {"size": 16, "batch_size": 2, "rounds": 1} if toy else {"size": 224, "batch_size": 256, "rounds": 5}
    precisions = ["float32", "bf16"]
    if torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False):
        precisions.remove("bf16")

    tables = []
    for model, precision in product(models, precisions):
        file = work / f"bench-{model}-{precision}.csv"
        if not file.exists():
            case = {"model": model, "precision": precision} | sizes
            write_csv(file, sl.bench(**case, whole_run=False, store=work / "mlruns", track=False).steps)
        tables.append(pd.read_csv(file))
        write_csv(out / "bench.csv", pd.concat(tables))


def table_five(toy):
    "The options of `localize` for each setting of `table5.toml`, and how many seeds each has."
    study = tomllib.loads((ROOT / "studies" / "table5.toml").read_text())
    grid = product(study["grid"]["data"], study["grid"]["model"])
    settings = [study["settings"] | data | {"model": model} for data, model in grid]
    if toy:
        return [settings[0] | TOY | {"digits": "built-in"}], 2
    return settings, study["seeds"]


def paper_rows(work, out, toy):
    """Write `rows.csv`, from the first seed of every setting, then the second, and so on. Returns why some cannot run.

    Rows that the file has are kept, so delete it to measure them again."""
    settings, seeds = table_five(toy)
    file = out / "rows.csv"
    rows = dict(list(pd.read_csv(file).groupby(["data", "model"]))) if file.exists() else {}
    problems = set()
    for count, setting in product(range(1, seeds + 1), settings):
        key = (setting["data"], setting["model"])
        if key in rows and rows[key]["seeds"].iloc[0] >= count:
            continue
        try:
            result = sl.localize(**setting, seeds=count, store=work / "mlruns", track=False)
        except sl.InputError as error:
            problems.add(str(error))
            continue
        rows[key] = row_of(result, setting["data"]).assign(model=setting["model"])
        write_csv(file, pd.concat(rows.values()).round(4))
    return sorted(problems)


def stop_after(minutes):
    "Interrupt this process after so long, as Ctrl-C does."
    timer = threading.Timer(60 * minutes, signal.raise_signal, [signal.SIGINT])
    timer.daemon = True
    timer.start()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=0, help="Stop after this long, with a checkpoint.")
    parser.add_argument("--toy", type=Path, metavar="FOLDER", help="Run at a toy size, and write to this folder.")
    given = parser.parse_args()
    if not given.toy and not torch.cuda.is_available():
        sys.exit("There is no CUDA device here. --toy FOLDER runs every piece on the CPU.")
    work = given.toy / "work" if given.toy else ROOT / "results" / "gpu"
    out = given.toy or MEASURED / "gpu"
    work.mkdir(parents=True, exist_ok=True)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a process in the background starts with it ignored
    if given.minutes:
        stop_after(given.minutes)
    try:
        run_tests(work)
        benchmark(work, out, given.toy)
        problems = paper_rows(work, out, given.toy)
    except KeyboardInterrupt:
        print("Stopped before the end. The same command goes on.")
        return
    print(f"The tables are in {out}.")
    if problems:
        sys.exit("\n".join(["Some rows are missing:", *problems]))


if __name__ == "__main__":
    main()
