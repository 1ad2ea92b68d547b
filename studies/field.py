"""The table of methods on Waterbirds and CelebA, on the results page.

    python studies/field.py FOLDER PART [PART ...]

FOLDER is that of `real.py`. Every method fine-tunes the same ResNet-18 by the same recipe, at 64 px and for one seed.
"""

from real import listed

import shortcutloc as sl

RECIPE = {"pretrained": True, "size": 64, "epochs": 3, "lr": 3e-4, "augment": "paper", "skew": "none", "seeds": 1}
METHODS = "dfr,groupdro,jtt,afr,xrm,swap,silverlining"


def with_groups(folder, name):
    "A table of all splits, with the true attribute."
    rows = listed(folder, name).assign(file=lambda rows: [file.resolve() for file in rows["file"]])
    rows.to_csv(table := folder / "work" / f"{name}-groups.csv", index=False)
    return table


def compared(folder, name):
    store = {"store": folder / "work" / "mlruns", "track": False}
    options = {"attribute": "attribute", "methods": METHODS}
    return sl.mitigate(with_groups(folder, name), "resnet18", **options, **RECIPE, **store)
