"""Draw the manual's pictures again. Each of the others has its own command beside it in the manual.

    python tools/pictures.py pretrained     the animation and four pictures of the pretrained models, in seconds
    python tools/pictures.py learning       learning.png and loss.png, from a default run; other flags go to that run

They go to a new folder under runs/; `--out docs` replaces the manual's own.
"""

import argparse
import io
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from PIL import Image  # it comes with matplotlib

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
import data  # noqa: E402
import dolfin  # noqa: E402
import ltnet  # noqa: E402


def pretrained(out: Path) -> None:
    model = dolfin.load(device="cpu")
    labels, pages = model.schema.labels, dolfin.generate(model, 12)

    walks, frames = [dolfin.trajectory(model, seed) for seed in range(6)], []
    for step in [*range(1, model.cfg.sample_steps - 1, 2), -1]:
        layouts = [walk[0][step] for walk in walks]
        for a in layouts:  # one page size, so that the frames are one size
            a.boxes, a.width, a.height = a.boxes / ((a.width, a.height) * 2) * ((612, 792) * 2), 612, 792
        data.draw({"From noise to pages": layouts}, None, labels, columns=6).savefig(
            buffer := io.BytesIO(), format="png"
        )
        frames.append(Image.open(buffer).convert("RGB").quantize(48))
    times = [120] * (len(frames) - 1) + [4000]  # it opens on the result, which is all that a still viewer shows
    frames[-1].save(buffer := io.BytesIO(), "gif", save_all=True, append_images=frames, duration=[1500, *times], loop=0)
    data.write_bytes(out / "denoising.gif", buffer.getvalue())
    data.draw_trajectory(*walks[0], out / "trajectory.png", labels)

    x0 = dolfin.encode(data.to_rows(pages[:1], model.schema), model)
    levels = torch.tensor([0, 10, 25, 40, 55, 70, 85, 100])
    x_t = model.schedule.add_noise(x0, levels, torch.randn(x0.shape, generator=torch.Generator().manual_seed(0)))
    noisy = data.from_rows(dolfin.decode(x_t, model), model.schema)
    captions = [f"t = {t}, s = {model.schedule.s[t].item():.2f}" for t in levels]
    data.draw(noisy, out / "noising.png", labels, columns=8, captions=captions)

    figure = data.Layout(["figure"], [[310, 70, 240, 260]])
    typed = data.Layout(["title", "text", "text", "text", "figure"])
    results = dolfin.generate(model, [typed] * 6) + dolfin.generate(model, [figure] * 6, complete=True)
    data.draw(
        results,
        out / "conditions.png",
        labels,
        6,
        beside=["Given: a title, three texts and a figure", "Given: one box"],
    )

    scenes = ltnet.load(device="cpu")
    graphs = ["person left of dog; umbrella above person", "cat inside couch; tv right of couch"]
    results = ltnet.generate(scenes, [graph for graph in graphs for _ in range(4)])
    data.draw(
        results, out / "graphs.png", scenes.schema.labels, beside=[g.replace("; ", "\n") for g in graphs], named=True
    )


def learning(out: Path, flags: list[str]) -> None:
    shown: dict[str, list[data.Layout]] = {}

    def watched(held_out: Callable[[], float], preview: Callable[[], list[data.Layout]]) -> Iterator[float]:
        for done in data.Run.steps(run, held_out, preview):
            if run.step in (30, 100, 300, 1000):
                shown[f"After {run.step:,} steps"] = preview()
            yield done
        shown[f"At the end: {run.step:,}"] = preview()

    with tempfile.TemporaryDirectory() as folder:
        sys.argv[1:] = ["--dataset", "publaynet", *flags, "--out", folder]
        run, dataset = dolfin.begin(data.arguments(None, dolfin.Config, []))
        run.steps = watched  # type: ignore[method-assign]
        dolfin.train(run, dataset)
        data.write_bytes(out / "loss.png", Path(folder, "loss.png").read_bytes())
    pages = [a for row in shown.values() for a in row]
    data.draw(pages, out / "learning.png", dataset.schema.labels, columns=8, beside=list(shown))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("which", choices=["pretrained", "learning"], nargs="?", default="pretrained")
    parser.add_argument("--out", type=Path, help="folder for the pictures (default: a new one under runs/)")
    args, flags = parser.parse_known_args()
    out = data.out_folder(args.out, "pictures")
    if args.which == "learning":
        learning(out, flags)
    else:
        parser.parse_args()  # this refuses any other flags
        pretrained(out)
    print(f"Wrote the pictures to {out}")


if __name__ == "__main__":
    data.run_command(main)
