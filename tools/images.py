"""From layouts to pictures, which is the last step of both papers.

    pip install diffusers transformers
    python tools/images.py runs/dolfin-rooms/samples.jsonl --prompt "a bright living room"
    python tools/images.py runs/ltnet-sample/samples.jsonl --prompt "a photograph of a park"

Line segments go through ControlNet (Dolfin, Appendix C.1), and labelled boxes through GLIGEN. The weights are several
GB, come from huggingface.co on first use, and have licences of their own. It has been run on tiny random weights only.
"""

import argparse
import io
import sys
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import data

BASE = "stable-diffusion-v1-5/stable-diffusion-v1-5"
CONTROLNET = "lllyasviel/sd-controlnet-mlsd"
GLIGEN = "masterful/gligen-1-4-generation-text-box"
MOST_BOXES = 30  # that GLIGEN takes


def pipeline(args: argparse.Namespace, lines: bool) -> Any:
    try:
        import diffusers
    except ImportError:
        raise data.Error("this script needs diffusers: pip install diffusers transformers") from None
    device = data.pick_device(args.device)
    how = {"dtype": torch.float16 if device.type == "cuda" else torch.float32}
    if lines:
        control = diffusers.ControlNetModel.from_pretrained(args.controlnet, **how)
        made = diffusers.StableDiffusionControlNetPipeline.from_pretrained(
            args.model or BASE, controlnet=control, **how
        )
    else:
        made = diffusers.StableDiffusionGLIGENPipeline.from_pretrained(args.model or GLIGEN, **how)
    return made.to(device)


def condition(a: data.Layout, side: int) -> dict[str, Any]:
    """What a pipeline needs to know of one layout."""
    if a.lines is not None:
        pixels = torch.from_numpy(data.render(a, side)) / 255
        return {"image": pixels.permute(2, 0, 1)[None]}
    if not 0 < len(a) <= MOST_BOXES:
        raise data.Error(f"layout {a.id} has {len(a)} boxes, and GLIGEN takes from 1 to {MOST_BOXES}")
    width, height = data.image_size(a, side)
    boxes = data.corners(a.boxes / a.page).clip(0, 1).tolist()
    return {"gligen_phrases": a.labels, "gligen_boxes": boxes, "width": width, "height": height}


def main() -> None:
    parser = data.parser(__doc__)
    parser.add_argument("layouts", type=Path, help="a layout file")
    parser.add_argument("--prompt", default="a photograph")
    parser.add_argument("-n", type=data.between(1, 10**5), default=4, help="how many of the layouts, from the first")
    parser.add_argument("--model", help=f"a folder or a hub name (default: {BASE} or {GLIGEN})")
    parser.add_argument("--controlnet", default=CONTROLNET, help="the same, for segments")
    parser.add_argument("--side", type=data.between(32, 4096), default=512, help="pixels on the longer side")
    parser.add_argument("--steps", type=data.between(1, 1000), default=30)
    parser.add_argument("--seed", type=data.between(0, 2**31), default=0)
    parser.add_argument("--device")
    parser.add_argument("--out", type=Path, help="an empty folder for the pictures (default: a new one under runs/)")
    args = parser.parse_args()
    data.check_out(args.out, args.layouts)
    if args.out and any(args.out.glob("*.png")):
        raise data.Error(f"{args.out} already holds pictures: choose another --out")
    layouts = data.read(args.layouts)[: args.n]
    conditions = [condition(a, args.side) for a in layouts]
    paint = pipeline(args, layouts[0].lines is not None)
    out, rng = data.out_folder(args.out, "images"), torch.Generator().manual_seed(args.seed)
    for number, given in enumerate(conditions, 1):
        [image] = paint(args.prompt, num_inference_steps=args.steps, generator=rng, **given).images
        image.save(buffer := io.BytesIO(), "png")
        data.write_bytes(out / f"{number:05}.png", buffer.getvalue())
    data.say(f"Wrote {len(layouts)} pictures to {out}")


if __name__ == "__main__":
    data.run_command(main)
