"""The field's table for one checkpoint: five tasks, a mean and a spread over seeds, and the samples saved.

    python tools/table.py --dataset publaynet
    python tools/table.py --dataset rico --checkpoint runs/dolfin-rico --fid-weights model_best.pth.tar

It follows the protocol in LayoutDM's code (Inoue et al. 2023), and prints where it cannot:

    free          1,000 samples, against the whole test split
    labels        one sample for each test layout, given its labels
    sizes         ...given its labels and sizes
    completion    ...given from one of its elements up to 30% of them
    tidying       ...given its boxes, with noise of deviation 0.1 on each centre and size
"""

import argparse
import importlib
import random
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import data
import metrics

KEYS = ["fid", "max_iou", "alignment", "overlap", "clean"]


def tasks(real: list[data.Layout], count: int, seed: int) -> dict[str, dict[str, Any]]:
    """For each task, what to ask of `generate`."""
    rng, noise = random.Random(seed), np.random.default_rng(seed)
    shuffled = metrics.shuffle_elements(real, rng)
    parts = [a.select(range(rng.randint(1, max(1, int(0.3 * (len(a) - 1)))))) for a in shuffled]
    return {
        "free": {"requests": count},
        "labels": {"requests": data.keep(shuffled, "labels")},
        "sizes": {"requests": data.keep(shuffled, "sizes")},
        "completion": {"requests": parts, "complete": True},
        "tidying": {"requests": [metrics.jitter(a, 0.1, noise) for a in shuffled], "roughness": 0.1},
    }


def row(name: str, scores: list[metrics.Scores]) -> str:
    cells = [name]
    for key in KEYS:
        values, digits = [found.get(key) for found in scores], metrics.SCORES[key][2]
        numbers = [value for value in values if isinstance(value, float)]
        spread = f" ± {statistics.stdev(numbers):.{digits}f}" if len(numbers) > 1 else ""
        cells.append(f"{statistics.mean(numbers):.{digits}f}{spread}" if numbers == values else "n/a")
    return "| " + " | ".join(cells) + " |"


def caveats(args: argparse.Namespace, dataset: data.Dataset, slots: int, trained_on: str) -> list[str]:
    notes = [f"{len(dataset.test):,} test layouts of {dataset.schema.name}; the model was trained on {trained_on}"]
    if "own splits" not in dataset.schema.name:
        notes.append("The split is ours, by a hash of each id, and not the field's")
    if slots < 25:
        notes.append(f"The model takes {slots} elements, and the protocol 25: longer layouts are left out")
    if not args.no_fid and not args.fid_weights:
        notes.append("FID is from a small network trained here, and does not compare with published figures")
    notes.append(f"Each result is {'one raw draw' if args.tries == 1 else f'the best of up to {args.tries} draws'}")
    notes.append("Alignment and MaxIoU lack two faults of the field's code: see docs/metrics.md")
    return notes


def main() -> None:
    parser = data.parser(__doc__)
    parser.add_argument("--dataset", default="publaynet", help="a name, file or folder: its test split is used")
    parser.add_argument("--checkpoint", type=Path, help="a run's model.pt (default: the pretrained weights)")
    parser.add_argument("--model", help="the model's file, if it is a copy of ours: my_dolfin for my_dolfin.py")
    parser.add_argument("--seeds", type=data.between(1, 100), default=3)
    parser.add_argument("--tries", type=data.between(1, 1000), default=1, help="the protocol has 1")
    parser.add_argument("-n", type=data.between(10, 10**6), default=1000, help="free samples")
    parser.add_argument("--fid-weights", type=Path, help="the field's FIDNetV3 checkpoint, for the published scale")
    parser.add_argument("--no-fid", action="store_true")
    parser.add_argument("--device")
    parser.add_argument("--out", type=Path, help="folder for the results (default: a new one under runs/)")
    args = parser.parse_args()
    data.check_out(args.out, args.dataset, ["reference.jsonl"])
    written_by = data.read_checkpoint(args.checkpoint)["model"] if args.checkpoint else "dolfin"
    if not args.model and written_by not in ("dolfin", "dolfin_ar"):  # a file may not choose what code is run
        raise data.Error(f"that checkpoint is of {written_by}.py; if that is a copy of a Dolfin file, give --model")
    module = importlib.import_module(args.model or written_by)
    model = module.load(args.checkpoint, args.device)
    dataset = data.load(args.dataset, min(25, model.schema.slots))
    real = dataset.test
    if dataset.schema.lines or len(real) < 10:
        raise data.Error(f"{args.dataset}: this table needs boxes, and a test split of at least 10 layouts")
    features = None if args.no_fid else metrics.fid_features(real, args.fid_weights)

    out = data.out_folder(args.out, "table")
    data.write(out / "reference.jsonl", real)
    scores: dict[str, list[metrics.Scores]] = {}
    for seed in range(args.seeds):
        for task, how in tasks(real, args.n, seed).items():
            if task == "free" or model.cfg.conditions:
                data.note(f"seed {seed}: {task}")
                made = module.generate(model, seed=seed, tries=args.tries, **how)
                data.write(out / f"samples-{task}-{seed}.jsonl", made)
                scores.setdefault(task, []).append(metrics.score(made, real, features))
    stand_ins = [
        random.Random(seed).sample(dataset.train, min(args.n, len(dataset.train))) for seed in range(args.seeds)
    ]
    scores["real training layouts"] = [metrics.score(layouts, real, features) for layouts in stand_ins]
    lines = ["| Task | " + " | ".join(metrics.SCORES[key][0] for key in KEYS) + " |", "|---" * (1 + len(KEYS)) + "|"]
    lines += [row(task, found) for task, found in scores.items()]
    lines += ["", *(f"- {note}." for note in caveats(args, dataset, model.schema.slots, model.schema.name))]
    data.write_bytes(out / "table.md", "\n".join(lines).encode())
    data.say("\n".join([*lines, f"\nThe table, the samples and the test split (reference.jsonl) are in {out}"]))


if __name__ == "__main__":
    data.run_command(main)
