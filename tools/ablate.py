"""Train small models that differ in one thing, on equal budgets, and print their scores as a table.

    python tools/ablate.py ladder         from Dolfin's plain method to our default, one change at a time
    python tools/ablate.py undo           our default, with each departure from Dolfin undone alone
    python tools/ablate.py size           Dolfin's Table 7: the size of the Transformer
    python tools/ablate.py paper-size     the same at the paper's own sizes and settings, which need a GPU
    python tools/ablate.py latent         Dolfin's Table 6: with and without an autoencoder
    python tools/ablate.py flow           flow matching, beside diffusion
    python tools/ablate.py feedback       what Dolfin-AR is told of the earlier elements
    python tools/ablate.py parts          LT-Net's Table 2
    python tools/ablate.py embeddings     LT-Net's Table 4
    python tools/ablate.py undo-ltnet     our default, with each departure from LT-Net undone alone

Each row is an ordinary command, which is printed, and most take under a minute. To try an idea, add a row.
Any other flags go to every row: --steps sets the budget.
"""

import argparse
import json
import statistics
import subprocess
import sys
from itertools import accumulate
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
import data  # noqa: E402

PAGES = "--dataset publaynet --steps 1000 --batch 64 --conditions 0 --layers 4 --width 64"
DOLFIN, LTNET = f"dolfin.py {PAGES}", "ltnet.py --dataset coco --steps 500 --batch 64"
LADDER = {  # each row has the flags of those above it too
    "The paper's method": f"{DOLFIN} --preset paper --heads 4 --mlp 2 --lr 3e-3 --decay 0.9 --sample-steps 30",
    "+ count first, no order": " --count-first",
    "+ stretched boxes, v, our schedule": " --origin top --box-scale 4 --predict v --schedule cosine --shift 4 --focus",
    "+ Muon": " --optimiser muon --lr 7e-3",
    "+ hints": " --hints",
    "+ classes by Bayes' rule": " --bayes",
    "+ a second look": " --second-look",
    "+ our sampler": " --sampler ddim --sample-steps 16 --lookahead .55 --early-eta .4 --late-noise 0 --guidance .5",
}
UNDO = ["--no-count-first", "--sort", "--no-bayes", "--no-second-look", "--no-hints", "--no-focus", "--shift 2.5"]
UNDO += ["--optimiser adamw --lr 3e-3", "--lookahead 0", "--early-eta 1", "--late-noise 1", "--guidance 0"]
UNDO_LTNET = ["--no-links", "--kl-weight 0.1 --kl-unit 1", "--kl-weight 0", "--pretrain 0.5 --finetune-lr 1e-5"]
UNDO_LTNET += ["--iou-weight 0", "--refine 1", "--temperature 1", "--dropout 0.1"]
PLAIN = "--no-hints --no-second-look --no-bayes --no-focus --box-scale 1 --sort"  # what a latent space leaves possible
WORDS = f"{LTNET} --steps 1500 --pretrain 0.99 --no-links"  # with links, the object IDs would work in two ways

BOXES = ["alignment", "overlap", "clean", "coverage"]
GRAPHS = ["coarse_miou", "unchecked_miou", "most_likely_miou", "unchecked_relation_accuracy", "unchecked_self_iou"]
STUDIES = {  # name: (the keys of metrics.json to show, each row's command)
    "ladder": (BOXES, dict(zip(LADDER, accumulate(LADDER.values()), strict=True))),
    "undo": (BOXES, {flags or "Default": f"{DOLFIN} {flags}" for flags in ["", *UNDO]}),
    "size": (BOXES, {f"{n} x {D}": f"{DOLFIN} --layers {n} --width {D}" for n, D in [(4, 48), (4, 64), (8, 64)]}),
    "paper-size": (
        BOXES,
        {
            f"{n} x {D}": f"dolfin.py --dataset publaynet --preset paper --layers {n} --width {D}"
            for n, D in [(4, 384), (4, 512), (8, 512)]
        },
    ),
    "latent": (BOXES, {"Tokens": f"{DOLFIN} {PLAIN}", "MLP latents": f"examples/latent.py {PAGES} {PLAIN}"}),
    "flow": (BOXES, {"Diffusion": DOLFIN, "Flow matching": f"examples/flow_matching.py {PAGES}"}),
    "feedback": (
        BOXES,
        {
            name: f"dolfin_ar.py {PAGES} --feedback-below {s}"
            for name, s in [("Never", 0), ("At low noise", 0.5), ("Always (default, and the paper)", 1)]
        },
    ),
    "parts": (
        GRAPHS,
        {
            "Baseline": f"{LTNET} --refiner-layers 0 --relation-weight 0",
            "+ relation loss": f"{LTNET} --refiner-layers 0",
            "+ refiner": f"{LTNET} --no-confidence",
            "+ confidence": LTNET,
        },
    ),
    "embeddings": (
        [f"predictor_{key}" for key in ("word_named", "word_unnamed", "word_relation", "object_id", "part_of_pair")],
        {
            "Neither": f"{WORDS} --no-object-ids --no-part-ids",
            "Part of pair": f"{WORDS} --no-object-ids",
            "Object ID": f"{WORDS} --no-part-ids",
            "Both": WORDS,
        },
    ),
    "undo-ltnet": (GRAPHS, {flags or "Default": f"{LTNET} {flags}" for flags in ["", *UNDO_LTNET]}),
}


def run(line: str, flags: list[str], out: Path) -> dict[str, Any]:
    """Run one command, and return its scores."""
    script, *words = line.split()
    words += [*flags, "--out", str(out)]
    print("python", script, *words)
    if subprocess.run([sys.executable, ROOT / script, *words], stdout=subprocess.DEVNULL).returncode:
        raise data.Error("that run failed")
    return json.loads((out / "metrics.json").read_bytes())


def cell(values: list[Any]) -> str:
    """The mean over the seeds and, if there are several, their standard deviation."""
    if None in values:
        return "n/a"
    mean = statistics.mean(values)
    digits = 3 if mean < 0.5 else 2 if mean < 5 else 1
    return f"{mean:.{digits}f}" + (f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else "")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--seeds", type=data.between(1, 100), default=1, help="runs of each row, to see the scatter")
    parser.add_argument("--out", type=Path, help="folder for the runs (default: a new one under runs/)")
    args, more = parser.parse_known_args()
    (keys, rows), out = STUDIES[args.study], data.out_folder(args.out, f"ablate-{args.study}")
    table, pages = [["", *keys], ["---"] * (1 + len(keys))], {}
    for i, (name, line) in enumerate(rows.items()):
        scores = [run(f"{line} --seed {seed}", more, out / f"{i}-{seed}") for seed in range(args.seeds)]
        table.append([name, *(cell([found[key] for found in scores]) for key in keys)])
        pages[name] = data.read(out / f"{i}-0" / "samples.jsonl")[:8]
    print("\n".join("| " + " | ".join(cells) + " |" for cells in table))
    data.draw(pages, out / f"{args.study}.png", columns=8, named=keys != BOXES)


if __name__ == "__main__":
    data.run_command(main)
