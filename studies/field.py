"""The table of methods on Waterbirds and CelebA, on the results page.

    python studies/field.py FOLDER PART [PART ...]

FOLDER is that of `real.py`. Every method fine-tunes the same network by the same recipe, for one seed. The part
`resnet50` is the published setting, which takes a GPU and whole images.
"""

import pandas as pd
from measuring import run_parts
from real import given, listed

import shortcutloc as sl
from shortcutloc.commands.mitigate.options import MitigateOptions
from shortcutloc.commands.mitigate.run import MethodRun
from shortcutloc.methods.jobs import PHASES
from shortcutloc.runner.running import run_seed
from shortcutloc.runner.setup import Setup

RECIPE = {"pretrained": True, "augment": "paper", "skew": "none", "seeds": 1}
METHODS = "dfr,groupdro,jtt,afr,xrm,swap,silverlining"


def with_groups(folder, name):
    "A table of all splits, with the true attribute."
    rows = listed(folder, name).assign(file=lambda rows: [file.resolve() for file in rows["file"]])
    rows.to_csv(table := folder / "work" / f"{name}-groups.csv", index=False)
    return table


def scored(table, network, size, method, seconds):
    "On the test split's true groups."
    found = sl.evaluate(table, network, attribute="attribute", size=size, store=table.parent / "mlruns", track=False)
    scores = {"worst_group_accuracy": found.groups["accuracy"].min(), "mean_accuracy": found.scores["accuracy"][0]}
    return scores | {"method": method, "seconds": seconds}


def classes_alone(folder, name):
    "The training split. A few validation images stand in for a test split, whose score is not used."
    rows = pd.read_csv(with_groups(folder, name)).drop(columns="attribute")
    few = rows.query("split == 'val'").groupby("label").head(20).assign(split="test")
    pd.concat([rows.query("split == 'train'"), few]).to_csv(
        table := folder / "work" / f"{name}-classes.csv", index=False
    )
    return table


def on_inferred_groups(folder, name, options):
    "GroupDRO alone, since ERM has its row already."
    own = MitigateOptions(classes_alone(folder, name), attribute="found", methods="groupdro", **options)
    run = run_seed(MethodRun.plan(Setup(own, MethodRun.as_found), own)[-1], 0).run
    return sl.load_network(f"{run.key}/network", options["store"]), run.record.metrics


def compared(folder, name, **setting):
    "`mitigate` shows the attribute only to the methods that need it. `repair` gets ERM's network and the classes."
    table, store = with_groups(folder, name), folder / "work" / "mlruns"
    options, size = RECIPE | setting | {"store": store, "track": False}, setting["size"]
    runs = (result := sl.mitigate(table, attribute="attribute", methods=METHODS, **options)).runs
    runs = runs.assign(seconds=sum(runs[f"{phase}_seconds"] for phase in PHASES), chosen=runs["method"] == result.best)
    network, times = on_inferred_groups(folder, name, options)
    more = [scored(table, network, size, "groupdro, inferred", sum(times[f"{phase}_seconds"] for phase in PHASES))]
    erm = sl.export(runs["run_id"][0], folder / "work" / f"erm-{name}-{size}", store=store)
    fixed = sl.repair(given(folder, name), erm, store=store, track=False)
    seconds = runs["seconds"][0] + fixed._record.ended - fixed._record.started
    more.append(scored(table, fixed.model or sl.load_network(runs["run_id"][0], store), size, "repair", seconds))
    return pd.concat([runs.filter([*more[0], "chosen", "idle"]), pd.DataFrame(more)]).assign(data=name)


def resnet18(folder):
    setting = {"model": "resnet18", "size": 64, "epochs": 3, "lr": 3e-4}
    return pd.concat(compared(folder, name, **setting) for name in ("waterbirds", "celeba"))


def resnet50(folder):
    setting = {"model": "resnet50.tv_in1k", "size": 224, "lr": 1e-4}
    return pd.concat(compared(folder, name, epochs=n, **setting) for name, n in {"waterbirds": 20, "celeba": 3}.items())


if __name__ == "__main__":
    run_parts(__doc__, resnet18, resnet50)
