"""The measurements of `mitigate` with painted cues on the results page.

    python studies/removing.py FOLDER PART [PART ...]

FOLDER holds what the part needs of `pneumoniamnist-subset.npz` (the MedMNIST layout) and `cifar10/` (parquet files).
"""

import cleaning_suite
import pandas as pd
from measuring import XRAYS, run_parts

import shortcutloc as sl

CUES = ["marker", "brightness", "marker+brightness"]


def ranking(data, **options):
    result = sl.mitigate(data, "small-cnn", epochs=5, track=False, keep_weights=False, **options)
    print(result)
    return result.ranking.filter(regex="^(method|idle|gap_closed|score|difference|worst_group_accuracy)(_low|_high)?$")


def by_cue(data, cues, **options):
    "ERM and SilverLining, where 95% of the training images have their class's cue, and the rest have none."
    rankings = [ranking(data, skew=cue, frequency=0.95, clean_cue="none", **options).assign(cue=cue) for cue in cues]
    return pd.concat(rankings)


def xrays(folder):
    return by_cue(folder / XRAYS, [*CUES, "marker(size=1/8, inset=1/8, place=bottom)"], size=64)


def animals(folder):
    return by_cue("cifar10", CUES, root=folder / "cifar10", classes="cat,dog", limit=4000, size=32, augment="none")


def suite(folder):
    "The regression suite, with the score of the uncleaned images beside it."
    rows = []
    for kind in cleaning_suite.KINDS:
        for cue in cleaning_suite.CUES:
            data = cleaning_suite.load(kind, cue, folder)
            uncleaned = cleaning_suite.score(data, cleaning_suite.make_job(data, 0).train())
            rows.append({"kind": kind, "cue": cue, "uncleaned": uncleaned} | cleaning_suite.measure(data))
            print(rows[-1], flush=True)
    return rows


if __name__ == "__main__":
    run_parts(__doc__, xrays, animals, suite)
