"""Train small models that differ in one thing, on equal budgets, and print their scores as a table.

    python tools/ablate.py ladder         from the paper's plain method to our default, one change at a time
    python tools/ablate.py size           Dolfin's Table 7: the size of the Transformer
    python tools/ablate.py latent         Dolfin's Table 6: with and without an autoencoder
    python tools/ablate.py feedback       what Dolfin-AR is told of the earlier elements
    python tools/ablate.py parts          LT-Net's Table 2
    python tools/ablate.py embeddings     LT-Net's Table 4

Each row is an ordinary command, which is printed, and takes a minute or two. To try an idea, add a row.
"""

import argparse
import json
import subprocess
import sys
from itertools import accumulate
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
import data  # noqa: E402

SMALL = "--dataset publaynet --steps 2000 --batch 64 --conditions 0"
LADDER = {
    "The paper's method": "--preset paper --layers 4 --width 64 --heads 4 --lr 3e-3 --decay 0.9",
    "+ reading order": " --sort",
    "+ top left corner, stretched": " --origin top --box-scale 4",
    "+ predict v": " --predict v --no-learn-variance",
    "+ our noise schedule": " --schedule cosine",
    "+ Muon": " --optimiser muon --lr 1e-2",
    "+ loss focused on boxes": " --focus",
    "+ neighbour hints": " --hints",
    "+ 30 steps, looking ahead": " --sampler ddim --sample-steps 30 --lookahead 0.6",
}
PLAIN = "--layers 4 --width 64 --no-hints --no-focus --box-scale 1"  # what a latent space leaves possible
BOXES, GRAPHS = ["alignment", "overlap", "coverage", "elements"], "ltnet.py --dataset coco --steps 500 --batch 64"
STUDIES = {  # name: (the scores to show, each row's command)
    "ladder": (BOXES, {k: f"dolfin.py {SMALL} {v}" for k, v in zip(LADDER, accumulate(LADDER.values()), strict=True)}),
    "size": (
        BOXES,
        {f"{n} x {D}": f"dolfin.py {SMALL} --layers {n} --width {D}" for n, D in [(4, 48), (4, 64), (8, 64)]},
    ),
    "latent": (BOXES, {"Tokens": f"dolfin.py {SMALL} {PLAIN}", "MLP latents": f"tools/latent.py {SMALL} {PLAIN}"}),
    "feedback": (
        BOXES,
        {
            name: f"dolfin_ar.py {SMALL} --layers 4 --width 64 --feedback-below {s}"
            for name, s in [("Never", 0), ("At low noise (default)", 0.5), ("Always (paper)", 1)]
        },
    ),
    "parts": (
        ["coarse_miou", "unchecked_miou", "most_likely_miou", "unchecked_relation_accuracy"],
        {
            "Baseline": f"{GRAPHS} --refiner-layers 0 --relation-weight 0",
            "+ relation loss": f"{GRAPHS} --refiner-layers 0",
            "+ refiner": f"{GRAPHS} --no-confidence",
            "+ confidence": GRAPHS,
            "The same without links": f"{GRAPHS} --no-links",
            "The same with the paper's KL": f"{GRAPHS} --kl-weight 0.1 --kl-unit 1",
        },
    ),
    "embeddings": (
        [f"predictor_{key}" for key in ("word_named", "word_unnamed", "word_relation", "object_id", "part_of_pair")],
        {
            "Neither": f"{GRAPHS} --pretrain 0.99 --no-object-ids --no-part-ids",
            "Part of pair": f"{GRAPHS} --pretrain 0.99 --no-object-ids",
            "Object ID": f"{GRAPHS} --pretrain 0.99 --no-part-ids",
            "Both": f"{GRAPHS} --pretrain 0.99",
        },
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--out", type=Path, help="folder for the runs (default: a new one under runs/)")
    args, more = parser.parse_known_args()  # any other flags go to every row
    (keys, rows), out = STUDIES[args.study], data.out_folder(args.out, f"ablate-{args.study}")
    table, pages = [["", *keys], ["---"] * (1 + len(keys))], []
    for i, (name, line) in enumerate(rows.items()):
        script, flags = line.split()[0], [*line.split()[1:], *more, "--out", str(out / str(i))]
        print("python", script, *flags)
        if subprocess.run([sys.executable, ROOT / script, *flags], stdout=subprocess.DEVNULL).returncode:
            raise data.Error(f"the run for {name!r} failed")
        scores = json.loads((out / str(i) / "metrics.json").read_bytes())
        table.append([name, *("n/a" if scores[key] is None else f"{scores[key]:.3g}" for key in keys)])
        pages += data.read(out / str(i) / "samples.jsonl")[:8]
    print("\n".join("| " + " | ".join(cells) + " |" for cells in table))
    data.draw(pages, out / f"{args.study}.png", data.PUBLAYNET, columns=8, beside=list(rows))


if __name__ == "__main__":
    data.run_command(main)
