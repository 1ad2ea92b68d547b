"""The data of polyps.toml.

    python studies/polyps.py KVASIR_SEG studies/polyps

KVASIR_SEG is the unpacked data set of *Kvasir-SEG: A Segmented Polyp Dataset*. Each of its frames has a polyp, so both
kinds of image are square crops: one that holds over 80% of the mask, and one that holds none of it.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

FRAME = 352  # pixels, to which a frame is squashed
SIDES = (130, 200)  # of a square that is cut from it: room for a polyp, and for a square beside one
SIZE = 96  # of a written crop
TRIES = 200  # random squares in each frame


def frames(folder):
    "Each frame's split, image and mask. A copy without a train/ folder gives every fifth frame to the test set."
    has_splits = any(folder.rglob("train"))
    for index, path in enumerate(sorted(folder.rglob("images/*.jpg"))):
        trains = path.parts[-3] == "train" if has_splits else index % 5 > 0
        image = Image.open(path).convert("RGB").resize((FRAME, FRAME))
        mask = Image.open(path.parent.with_name("masks") / path.name).convert("L").resize((FRAME, FRAME))
        yield "train" if trains else "test", image, np.asarray(mask) > 127


def windows(mask, rng):
    "The first random square that holds the polyp, and the first that holds none of it, if there are such."
    found = {}
    for side in rng.integers(SIDES[0], SIDES[1] + 1, TRIES):
        left, top = rng.integers(FRAME - side + 1, size=2)
        held = mask[top : top + side, left : left + side].sum() / mask.sum()
        if held == 0 or held > 0.8:
            found.setdefault("polyp" if held else "none", (left, top, side))
    return found


def yolo_lines(mask):
    "A box for each piece of a square mask, but for slivers."
    for down, across in ndimage.find_objects(ndimage.label(mask)[0]):
        edges = np.array([[across.start, down.start], [across.stop, down.stop]]) / len(mask)
        if np.ptp(edges, axis=0).min() > 0.05:
            yield "0 " + " ".join(f"{value:.6f}" for value in [*edges.mean(0), *np.ptp(edges, axis=0)]) + "\n"


def crops(folder, out):
    "Write the crops as YOLO folders."
    out.mkdir()
    (out / "classes.txt").write_text("polyp\n")
    for index, (split, image, mask) in enumerate(frames(folder)):
        for kind in ("images", "labels"):
            (out / kind / split).mkdir(parents=True, exist_ok=True)
        for kind, (left, top, side) in windows(mask, np.random.default_rng(index)).items():
            crop = image.resize((SIZE, SIZE), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
            crop.save(out / "images" / split / f"{index}-{kind}.png")
            lines = yolo_lines(mask[top : top + side, left : left + side])
            (out / "labels" / split / f"{index}-{kind}.txt").write_text("".join(lines))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    crops(*map(Path, sys.argv[1:]))
