import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import data

ROOT = Path(__file__).resolve().parents[1]
TINY = {
    "dolfin": "--layers 1 --width 16 --batch 8 --sample-steps 2",
    "dolfin_ar": "--layers 2 --causal-layers 1 --width 16 --batch 8 --sample-steps 2",
    "ltnet": "--layers 1 --width 16 --batch 8 --pretrain 0.2",
}
SMALL = {"layers": 2, "width": 16, "batch": 8, "steps": 3}  # the same, for train()
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    """Each test has its own folder and data home, and any download ends at a closed port on this machine."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAYOUT_DATA", str(tmp_path / "home"))
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for name in "https_proxy", "HTTPS_PROXY":
        monkeypatch.setenv(name, "http://127.0.0.1:9")
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.setenv(name, "127.0.0.1")


@pytest.fixture
def shared():
    folder = ROOT.parent / "shared"
    if not (folder / "metrics" / "cases.json").exists():
        pytest.skip("needs the real data and reference values in ../shared")
    return folder


@pytest.fixture
def command(monkeypatch, capsys):
    """Run a file's real command line in this process; returns what it printed."""

    def run(module, line, *more):
        monkeypatch.setattr(sys, "argv", [module.__name__, *line.split(), *map(str, more)])
        module.main()
        return capsys.readouterr().out

    return run


def python(script, *args, **how):
    return subprocess.run([sys.executable, ROOT / script, *map(str, args)], capture_output=True, text=True, **how)


def make(kind, count):
    rng = data.random.Random(1)
    return [replace(data.BUILT_IN[kind][0](rng), id=str(i)) for i in range(count)]


@pytest.fixture
def pages():
    data.write("pages.jsonl", make("synthetic", 60))
    return "pages.jsonl"


def save(name, *records):
    Path(name).write_text("".join(json.dumps(r) + "\n" for r in records), "utf-8")
    return name


def random_layout(rng, n, labels="abc"):
    boxes = np.hstack([rng.uniform(0, 50, (n, 2)), rng.uniform(1, 50, (n, 2))])
    return data.Layout([str(c) for c in rng.choice(list(labels), n)], boxes, 100, 100)


def schema(labels="abc", slots=4, lines=False):
    frames = [[100, height, n, 1] for height in (100, 200) for n in range(1, slots + 1)]
    return data.Schema("test", list(labels), [], slots, lines, [[50, 50], [100, 100], [200, 200]], frames)


def shake(model):
    """Layers that start at zero would hide a leak, so give every weight a random value."""
    with torch.no_grad():
        for p in model.parameters():
            p.normal_(0, 0.3, generator=torch.Generator().manual_seed(p.numel()))
    return model.eval()


@pytest.fixture
def float32(monkeypatch):
    monkeypatch.setattr(data, "fast_bfloat16", lambda device: False)
