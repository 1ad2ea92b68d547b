"""A placebo for the tracing of marks. It needs the models and audits that the table `marks/repairs` leaves.

No command traces a mark where there is none, so this script uses the package's own modules.
"""

from dataclasses import fields

import numpy as np
from marks import SIZE, hidden

import shortcutloc as sl
from shortcutloc.cues.cue import together
from shortcutloc.cues.files import read_cue
from shortcutloc.cues.kinds.mark import Mark
from shortcutloc.cues.swapping import swapped
from shortcutloc.training.evaluation import predict

BENIGN = 0
MALIGNANT = 1
REPEATS = 4  # source images for each cancer


def displaced(cue, lent_by, name):
    "The cue, but each image `row` is traced in the patches where the image `lent_by[row]` has its marks."

    class Displaced(Mark):
        revision = name  # which keeps its masks apart in the cache

        def odds(self, source, rows):
            return super().odds(source, lent_by[rows])

    return together([Displaced(*(getattr(mark, field.name) for field in fields(mark))) for mark in cue.parts])


def share_right(model, cancers, cue, sources, gives):
    "The share of the cancers that the model calls malignant, with the marks of the `sources` or only their edit."
    edited = swapped(cancers, cue, sources, np.full(len(cancers), gives))
    return (predict(model, edited).argmax(1) == MALIGNANT).mean()


def tissue(folder):
    """Tracing takes some bright tissue along with a mark. Does that alone turn answers?

    The test split's unmarked cancers get the marks of benign scans, or else what is traced in the same patches of
    benign scans that have no mark."""
    for seed in range(3):
        table, truth = hidden(folder, f"skewed-{seed}")
        model = sl.load_model("resnet18", 2, weights=table.with_name(f"busi-{seed}.pth"), size=SIZE)
        cue = read_cue(table.with_name(f"audit-busi-{seed}") / "cues" / "marks.safetensors")
        test = sl.load_data(table, size=SIZE, group="group").test.clean
        has = cue.carriers(test.source, test.rows)
        plain = ~has & ~truth["marked"].to_numpy(bool)[test.rows]

        cancers = test[np.tile(np.flatnonzero(plain & (test.labels == MALIGNANT)), REPEATS)]
        marked = test[np.resize(np.flatnonzero(has & (test.labels == BENIGN)), len(cancers))]
        unmarked = test[np.resize(np.flatnonzero(plain & (test.labels == BENIGN)), len(cancers))]
        lent_by = np.arange(len(truth))
        lent_by[unmarked.rows] = marked.rows

        edits = {"marks": (cue, marked), "tissue": (displaced(cue, lent_by, f"displaced {seed}"), unmarked)}
        for name, (edit, sources) in edits.items():
            row = {"seed": seed, "put_on": name, "cancers": len(cancers) // REPEATS}
            row["without"] = share_right(model, cancers, edit, sources, gives=False)
            row["with"] = share_right(model, cancers, edit, sources, gives=True)
            yield row


TABLES = [tissue]
