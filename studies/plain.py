"""A user's model: ResNet-18, fine-tuned by a plain script that knows nothing of shortcutloc.

    python studies/plain.py TABLE SIZE SEED OUT.pth [EPOCHS BATCH]

TABLE has the columns `file`, `label` and `split`. Classes are numbered in the order of their names.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torchvision.transforms.functional import normalize

RATE = 3e-4


def read(files, size: int) -> torch.Tensor:
    opened = (Image.open(file).convert("RGB").resize((size, size), Image.Resampling.BILINEAR) for file in files)
    return torch.from_numpy(np.stack(list(opened))).permute(0, 3, 1, 2)


def features(model, files, size: int) -> torch.Tensor:
    "What the model's last layer gets."
    model = model.eval().to(memory_format=torch.channels_last)
    batches = (
        normalize(each / 255, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD) for each in read(files, size).split(32)
    )
    with torch.no_grad():
        return torch.cat([model.forward_head(model.forward_features(each), pre_logits=True) for each in batches])


def fine_tune(table: Path, size: int, seed: int, out: Path, epochs: int = 3, batch_size: int = 64) -> None:
    rows = pd.read_csv(table).query("split == 'train'")
    images = read((table.parent / name for name in rows["file"]), size)
    codes, classes = pd.factorize(rows["label"], sort=True)
    torch.manual_seed(seed)
    model = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=len(classes))
    model = model.to(memory_format=torch.channels_last)
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(rows)).split(batch_size)]
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, total_steps=len(batches))
    for batch in batches:
        inputs = normalize(images[batch] / 255, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
        inputs = torch.where(torch.rand(len(batch), 1, 1, 1) < 0.5, inputs.flip(3), inputs)
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), torch.tensor(codes)[batch]).backward()
        optimizer.step()
        schedule.step()
    torch.save(model.to(memory_format=torch.contiguous_format).state_dict(), out)


if __name__ == "__main__":
    if len(sys.argv) not in (5, 7):
        sys.exit(__doc__)
    fine_tune(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]), *map(int, sys.argv[5:]))
