"""The measurements of `localize` on the results page.

    python studies/localizing.py FOLDER PART [PART ...]

They use the built-in digits, so FOLDER may be any.
"""

import pandas as pd
from measuring import run_parts

import shortcutloc as sl

SHARES = ["seed", "view", "block", "encoding", "forgetting"]


def demo(folder):
    result = sl.localize(track=False)
    anchors = result.errors.query("shared == 'all'").pivot(index="seed", columns="anchor", values="clean_error")
    shares = {"summary": result.summary, "shares": result.contributions[SHARES]}
    return shares | {"anchors": anchors.reset_index()}


def bf16(folder):
    "The demo's shares in bf16."
    return sl.localize(precision="bf16", track=False).contributions[SHARES]


def shapley(folder):
    "The demo with every set of blocks."
    result = sl.localize(sets="all", track=False, keep_weights=False)
    return {"summary": result.summary, "shares": result.contributions[SHARES]}


def batchnorm(folder):
    "Single blocks. Each network trains once, and is evaluated with either running statistics."
    errors = [
        sl.localize(sets="single", seeds=5, norm_stats=statistics, track=False).errors.assign(statistics=statistics)
        for statistics in ("own", "anchor")
    ]
    return pd.concat(errors)[["statistics", "seed", "anchor", "shared", "clean_error", "diverged"]]


if __name__ == "__main__":
    run_parts(__doc__, demo, bf16, shapley, batchnorm)
