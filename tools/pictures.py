"""Draw the manual's pictures of the pretrained models again, into docs/ (or the folder that is given).

python tools/pictures.py
"""

import io
import sys
from pathlib import Path

import torch
from PIL import Image  # it comes with matplotlib

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
import data  # noqa: E402
import dolfin  # noqa: E402
import ltnet  # noqa: E402


def main() -> None:
    out, model = Path(sys.argv[1]) if sys.argv[1:] else ROOT / "docs", dolfin.load(device="cpu")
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

    x0, levels = (
        dolfin.encode(data.to_rows(pages[:1], model.schema), model),
        torch.tensor([0, 10, 25, 40, 55, 70, 85, 100]),
    )
    x_t = model.schedule.add_noise(x0, levels, torch.randn(x0.shape, generator=torch.Generator().manual_seed(0)))
    noisy = data.from_rows(dolfin.decode(x_t, model, torch.zeros(x_t.shape[:2], dtype=torch.bool)), model.schema)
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


if __name__ == "__main__":
    data.run_command(main)
