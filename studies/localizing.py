"""The measurements of `localize` on the results page.

    python studies/localizing.py FOLDER PART [PART ...]

FOLDER holds `pneumoniamnist-subset.npz` (the MedMNIST layout), which only the part `cleaning` needs.
"""

import pandas as pd
from measuring import XRAYS, run_parts

import shortcutloc as sl

SHARES = ["seed", "view", "block", "encoding", "forgetting"]


def demo(folder):
    "The demo, evaluated twelve times on its way."
    result = sl.localize(timeline=12, track=False)
    anchors = result.errors.query("shared == 'all'").pivot(index="seed", columns="anchor", values="clean_error")
    shares = {"summary": result.summary, "shares": result.contributions[SHARES]}
    return shares | {"anchors": anchors.reset_index(), "timeline": result.timeline}


def bf16(folder):
    "The demo's shares in bf16."
    return sl.localize(precision="bf16", track=False).contributions[SHARES]


def shapley(folder):
    "The demo with every set of blocks."
    result = sl.localize(sets="all", track=False, keep_weights=False)
    return {"summary": result.summary, "shares": result.contributions[SHARES], "interactions": result.interactions}


def batchnorm(folder):
    "Single blocks. Each network trains once, and is evaluated with either running statistics."
    errors = [
        sl.localize(sets="single", seeds=5, norm_stats=statistics, track=False).errors.assign(statistics=statistics)
        for statistics in ("own", "anchor")
    ]
    return pd.concat(errors)[["statistics", "seed", "anchor", "shared", "clean_error", "diverged"]]


def cleaning(folder):
    "A marker on X-rays, before and after SilverLining."
    result = sl.localize_cleaned(folder / XRAYS, size=32, skew="marker", frequency=0.95, epochs=5, track=False)
    print(result)
    tables = {"anchors": result.anchors.reset_index()}
    for when, each in (("before", result.before), ("after", result)):
        tables |= {f"{when}-summary": each.summary, f"{when}-shares": each.contributions[SHARES]}
    return tables


if __name__ == "__main__":
    run_parts(__doc__, demo, bf16, shapley, batchnorm, cleaning)
