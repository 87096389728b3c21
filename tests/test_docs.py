"""Run what the manual shows, on a tiny budget, and the tools and the installed package."""

import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, TINY, make
from matplotlib.image import imsave

import ablate
import benchmark
import data
import image_fid
import pictures

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def stand_ins():
    data.write("home/publaynet/train.jsonl", make("synthetic", 150))
    data.write("home/coco/train.jsonl", make("scenes", 60))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, command, stand_ins):
    text, names = page.read_text("utf-8"), {}
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in linked.read_text("utf-8").lower().replace("-", " ")
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "jsonl":
            Path("my.jsonl").write_text(block)
        elif language == "python":
            exec(block, names)
        for line in re.findall(r"\bpython (\S+\.py.*)", block) if language == "sh" else []:
            script, *args = shlex.split(line, comments=True)
            name = Path(script).stem
            if name in TINY and "sample" not in args:
                args += [*TINY[name].split(), "--minutes", "0", "--steps", "2"]
            assert command(importlib.import_module(name), "", *args)


def test_the_exercises_edit_lines_that_exist():
    edits = re.findall(r"```diff\n-(.*)\n", (ROOT / "docs/diffusion.md").read_text("utf-8"))
    assert len(edits) == 5 and all((ROOT / "dolfin.py").read_text("utf-8").count(edit.strip()) == 1 for edit in edits)


def test_ablations(command, stand_ins, monkeypatch):
    for _, rows in ablate.STUDIES.values():
        settings = set()
        for line in rows.values():
            monkeypatch.setattr(sys, "argv", line.split())
            module = importlib.import_module(Path(sys.argv[0]).stem.replace("latent", "dolfin"))
            settings.add((sys.argv[0], repr(module.begin(data.arguments(None, module.Config, []))[0].cfg)))
        assert len(settings) == len(rows)  # every row is accepted, and differs from the others
    assert ablate.cell([1.0, 2.0, 3.0]) == "2.00 ± 1.00" and ablate.cell([0.25]) == "0.250"
    assert "| MLP latents |" in command(ablate, f"latent --out study --steps 2 {TINY['dolfin']}")
    assert Path("study/latent.png").exists()
    with pytest.raises(data.Error, match="does not save its autoencoder"):
        command(importlib.import_module("latent"), "sample")


def test_the_manual_s_pictures_are_drawn_again(command, stand_ins):
    command(pictures, "pretrained --out new")
    command(pictures, f"learning --out new --steps 31 {TINY['dolfin']}")
    drawn = {f.name for f in Path("new").iterdir()}
    assert len(drawn) == 7 and drawn <= {f.name for f in (ROOT / "docs").iterdir()}


def test_benchmark(command, stand_ins, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(benchmark, "seconds", lambda job, budget=0, timed=benchmark.seconds: timed(job, 1e-9))
    benchmark.measure_model("dolfin", ["--preset", "fast", "--dataset", "publaynet", *TINY["dolfin"].split()])
    benchmark.measure_scores("publaynet", 2)
    speed, scoring = capsys.readouterr().out.splitlines()
    assert speed.startswith("| dolfin | fast |") and scoring.startswith("| 300 |") and scoring.count(" s |") == 9
    command(importlib.import_module("dolfin"), f"--dataset publaynet --steps 2 --out run {TINY['dolfin']}")
    assert (
        command(benchmark, "steps -n 10 --checkpoint run --out plots").count("DDPM") == 5
        and Path("plots/steps.png").exists()
    )


def test_rendered_fid(command, monkeypatch, pages):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(data.Error, match="pip install timm"):
        command(image_fid, f"{pages} {pages}")
    monkeypatch.setattr(image_fid, "inception", lambda device: lambda x: 10 * x.mean((2, 3)))  # the mean colour
    for folder, value in ("dark", 0), ("light", 255):
        Path(folder).mkdir()
        for i in range(4):
            imsave(f"{folder}/{i}.{'png' if i % 2 else 'jpg'}", np.full((8, 8, 3), value, np.uint8))
    assert command(image_fid, "dark light").split()[-4:] == ["generated", "300.00", "real", "0.00"]
    assert float(command(image_fid, f"{pages} dark").split()[-3]) > 50


def test_the_installed_package(pages):
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "docs"))
    pip = [
        sys.executable,
        *"-m pip install -q --no-deps --no-index --no-build-isolation --target site ./source".split(),
    ]
    subprocess.run(pip, check=True)
    assert {f.name.split("-")[0] for f in Path("site").iterdir()} == {"bin", "minlayout"}
    lines = ["dolfin sample", "dolfin-ar sample", "ltnet sample --graph cat"]
    for line in *lines, f"dolfin --dataset {pages} --steps 2 --out run {TINY['dolfin']}":
        subprocess.run(f"site/bin/{line}".split(), env=os.environ | {"PYTHONPATH": "site"}, check=True)
    assert len(list(Path("runs").glob("*/samples.png"))) == 3 and json.loads(Path("run/metrics.json").read_text())
