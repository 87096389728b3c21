"""Dolfin-AR: diffusion on layouts, one element at a time (Wang et al. 2023, Section 3.3).

As in Dolfin, each box is 16 numbers, noise is added to them, and a Transformer learns to say what the noise was; new
pages are made by taking predicted noise away from pure noise, step by step. But Dolfin guesses the noise of all the
elements at once, so each guess must hedge against the others. Dolfin-AR guesses them in turn, and tells each guess the
earlier ones: the second paragraph can line up with where the first *will* be. If diffusion is new to you, read
dolfin.py first. This file is complete without it, and differs in the attention, the network, the loss and the sampler.

    python dolfin_ar.py                          train on synthetic pages, then sample, draw and score
    python dolfin_ar.py --dataset publaynet      the same on real pages (or a file of your own)
    python dolfin_ar.py --preset paper           the paper's own settings, on the same code
    python dolfin_ar.py sample                   sample from the pretrained weights, or from --checkpoint FILE
    python dolfin_ar.py sample --labels "title,text,text,figure"

Sections: 1 settings, 2 tokens, 3 noising, 4 network, 5 loss, 6 sampling, 7 training, 8 command line.
Shapes: B layouts, N slots in each, D the network's width, T noise levels. "Departure" marks what the paper does not do.
The core is `Schedule.add_noise`, `diffusion_loss` and `denoise`. On a first read, skip `hints` and `Muon`.
"""

import copy
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:  # run from a folder, or installed as the package `minlayout`
    import data
    import metrics
else:
    from . import data, metrics

# ---- 1. Settings -----------------------------------------------------------------------------------------------------


@dataclass
class Config:
    """Every field is also a flag. The defaults learn fastest on a laptop; PAPER, below, has the paper's values."""

    layers: int = data.setting(6, "Transformer layers", 1, 64)
    causal_layers: int = data.setting(2, "how many of them, the last, go element by element", 1, 64)
    feedback_below: float = data.setting(0.5, "earlier noise is fed back only up to this noise s; 1 is always", 0, 1)
    width: int = data.setting(96, "numbers that stand for an element inside the network", 4, 4096)
    heads: int = data.setting(4, "attention heads", 1, 64)
    hints: bool = data.setting(True, "show the network how each edge lies to its neighbours")
    slots: int = data.setting(0, "most elements in a layout; 0 follows the data", 0, data.MAX_ELEMENTS)
    box_scale: float = data.setting(4.0, "boxes span +-this, against +-1 for the rest of a token", 0.1, 100)
    origin: str = data.setting("top", "the corner that places a box: top left or bottom left", "top", "bottom")
    sort: bool = data.setting(True, "put each layout's elements in reading order")
    schedule: str = data.setting("cosine", "how the noise grows: cosine or linear", "cosine", "linear")
    timesteps: int = data.setting(100, "T, the number of noise levels", 30, 1000)
    predict: str = data.setting("v", "what the network outputs: v or noise", "v", "noise")
    focus: bool = data.setting(True, "at low noise, spend the loss on the boxes")
    conditions: float = data.setting(0.4, "share of training layouts that are partly given", 0, 1)
    augment: float = data.setting(1.0, "how much layouts are warped; small sets get more", 0, 2)
    optimiser: str = data.setting("muon", "muon or adamw", "muon", "adamw")
    lr: float = data.setting(1e-2, "peak learning rate", 1e-9, 1e9)
    decay: float = data.setting(0.9, "last share of the run, over which the learning rate falls to 0", 0, 1)
    batch: int = data.setting(0, "layouts a step; 0 suits the device and the slots", 0, 65536)
    steps: int = data.setting(0, "training steps; 0 suits the size of the data set", 0, 10**9)
    minutes: float = data.setting(0.0, "train by the clock instead of by steps", 0, 10**6)
    seed: int = data.setting(0, "the same seed gives the same run", 0, 2**31)
    sampler: str = data.setting("ddim", "ddim or ddpm", "ddim", "ddpm")
    sample_steps: int = data.setting(30, "noise levels visited in sampling", 1, 1000)
    eta: float = data.setting(1.0, "fresh noise in a DDIM step: from 0, none, to 1, as much as DDPM", 0, 1)
    lookahead: float = data.setting(0.6, "how far a DDIM step extends the trend of its estimates", 0, 1)
    sized_noise: float = data.setting(0.5, "scales a DDIM step's fresh noise when every size is given", 0, 1)

    def __post_init__(self) -> None:
        data.check_settings(self)
        if self.causal_layers > self.layers:
            raise data.Error(f"--causal-layers can be at most --layers, {self.layers}")
        if self.sample_steps > self.timesteps:
            raise data.Error(f"--sample-steps can be at most the number of noise levels, {self.timesteps}")


PAPER: dict[str, Any] = (  # Sections 2.1, 3.3 and 5.1.2. Only its batch of 6,000 and its 96 hours are cut.
    {"layers": 4, "width": 512, "heads": 8, "hints": False, "box_scale": 1.0, "origin": "bottom", "sort": False}
    | {"schedule": "linear", "predict": "noise", "focus": False, "augment": 0.0}
    | {"optimiser": "adamw", "lr": 1e-4, "decay": 0.0, "eta": 0.0, "sample_steps": 100, "lookahead": 0.0}
    | {"sized_noise": 1.0, "causal_layers": 4, "feedback_below": 1.0}
)

# ---- 2. Tokens -------------------------------------------------------------------------------------------------------
# An element is a 4 x 4 token (Section 2.1), which we keep flat:
#
#     x  y  h  w      its box; for a line segment, its two ends x0 y0 x1 y1 (Section 3.5)
#     H  W  H  W      the size of the page
#     c  c  c  c      its class, as eight signs
#     c  c  c  c
#
# Every layout has N tokens. Spare ones belong to the class "empty", so the model also decides how many elements there
# are. Diffusion treats all 16 entries alike, as real numbers: that is the paper's idea.

BOX, SIZE, PAGE, CLASS = slice(0, 4), slice(2, 4), slice(4, 8), slice(8, 16)  # the parts of a flat token


def class_codes(classes: int) -> Tensor:
    """(1 + classes, 8) signs, "empty" first: one-hot where that fits in eight, and otherwise binary."""
    number = torch.arange(1 + classes)[:, None]
    bits = (number == torch.arange(8)) if classes < 8 else (number >> torch.arange(8)) & 1
    return 2.0 * bits - 1


def encode(rows: Tensor, model: "DolfinAR") -> Tensor:
    """(B, N, 7) rows (see data.to_rows) -> (B, N, 16) tokens. What is unknown, NaN, stays NaN."""
    x, y, w, h, page_w, page_h, label = rows.unbind(-1)  # (B, N) each: lengths from 0 to 1, and label 0 is "empty"
    y = 1 - y - h if model.cfg.origin == "bottom" and not model.schema.lines else y
    box = torch.stack([x, y, x + w, y + h] if model.schema.lines else [x, y, h, w], -1)
    box = torch.where(label[..., None] == 0, model.nowhere, box)
    page = torch.stack([page_h, page_w, page_h, page_w], -1)
    code = model.codes[label.nan_to_num().long()].where(~label[..., None].isnan(), math.nan)
    # Departure: boxes are stretched past [-1, 1]. A hundredth of a page matters, and half a class sign does not.
    return torch.cat([(2 * box - 1) * model.cfg.box_scale, 2 * page - 1, code], -1)


def boxes_of(tokens: Tensor, model: "DolfinAR") -> tuple[Tensor, ...]:
    """x, y, w, h, each (B, N), in fractions of the page from its top left."""
    box = (tokens[..., BOX] / model.cfg.box_scale + 1) / 2
    if model.schema.lines:
        x0, y0, x1, y1 = box.unbind(-1)
        return x0, y0, x1 - x0, y1 - y0
    x, y, h, w = box.unbind(-1)
    return x, 1 - y - h if model.cfg.origin == "bottom" else y, w, h


def decode(tokens: Tensor, model: "DolfinAR", filled: Tensor | None = None) -> Tensor:
    """Tokens -> rows. Each takes the class whose code is nearest; a slot that is `filled`, (B, N), cannot be empty."""
    likeness = tokens[..., CLASS] @ model.codes.T  # (B, N, 1 + classes)
    if filled is not None:
        likeness[..., 0].masked_fill_(filled, -math.inf)
    page = tokens[..., PAGE].unflatten(-1, (2, 2)).mean(-2)  # it is written twice: take the mean
    page_h, page_w = (page / 2 + 0.5).unbind(-1)
    return torch.stack([*boxes_of(tokens, model), page_w, page_h, likeness.argmax(-1).float()], -1)


# ---- 3. Noising ------------------------------------------------------------------------------------------------------


class Schedule(nn.Module):
    """The forward process. At level t, a token is a_t parts data and s_t parts noise, with a_t^2 + s_t^2 = 1.

    Level 0 is the clean layout and level T is all noise. The papers write a_t^2 as alpha_bar_t.
    So x_t = a x_0 + s noise turns along a quarter circle from data to noise. Its velocity is v = a noise - s x_0.
    """

    a: Tensor  # (T + 1, 1, 1), so that a[t] broadcasts over a batch of layouts
    s: Tensor

    def __init__(self, kind: str, T: int) -> None:
        super().__init__()
        if kind == "linear":  # DDPM's betas were chosen for 1,000 levels: scale them, or level T is not all noise
            alpha_bar = (1 - torch.linspace(1e-4, 0.02, T, dtype=torch.float64) * 1000 / T).cumprod(0)
            log_snr = alpha_bar.logit()  # ln(a^2 / s^2), the signal-to-noise ratio
        else:
            # Departure: the cosine schedule turns at a steady pace, so log_snr = -2 ln tan(angle). Ours is higher and
            # a little steeper, 2.5 - 2.2 ln tan(angle), to spend more time on noise of a few pixels.
            log_snr = 2.5 - 2.2 * ((torch.arange(T, dtype=torch.float64) + 0.5) / T * math.pi / 2).tan().log()
        log_snr = F.pad(log_snr, (1, 0), value=math.inf)[:, None, None]
        self.register_buffer("a", log_snr.sigmoid().sqrt().float(), persistent=False)
        self.register_buffer("s", (-log_snr).sigmoid().sqrt().float(), persistent=False)

    def add_noise(self, x0: Tensor, t: Tensor, noise: Tensor) -> Tensor:
        """Jump straight to level t: x_t = a_t x_0 + s_t noise (Equation 1)."""
        return self.a[t] * x0 + self.s[t] * noise

    def levels(self, K: int) -> Tensor:
        """K + 1 of the levels, from T down to 0, for sampling. They are closest together at both ends.

        Near T the kind of page is decided, and near 0 the last pixels. The "- i" keeps them distinct, so K = T is all.
        """
        T, i = len(self.a) - 1, torch.arange(K + 1, device=self.a.device)
        return T - i - ((T - K) * (i / K * math.pi / 2).sin() ** 3).round().long()

    def kept(self, t: Tensor, u: Tensor) -> Tensor:
        """r = SNR_t / SNR_u: the share of a cleaner level u's signal-to-noise ratio that is left at level t."""
        return (self.a[t] * self.s[u] / (self.a[u] * self.s[t])) ** 2


# ---- 4. The network --------------------------------------------------------------------------------------------------


def modulate(h: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Adaptive layer norm: normalise, then scale and shift by amounts that depend on the noise level."""
    return torch.addcmul(shift, F.layer_norm(h, h.shape[-1:]), 1 + scale)


def zeros(inputs: int, outputs: int) -> nn.Linear:
    """A layer that starts at zero, so that each block starts as the identity and the network by predicting 0."""
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def attend(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None) -> Tensor:
    """softmax(q k^T / sqrt(d)) v, on (B, heads, N, d), over the keys that each query is allowed."""
    if q.is_cpu and q.dtype == torch.bfloat16 and q.requires_grad:  # here the fused kernel is many times slower
        scores = q * q.shape[-1] ** -0.5 @ k.mT
        return (scores if allowed is None else scores.masked_fill(~allowed, -math.inf)).softmax(-1) @ v
    return F.scaled_dot_product_attention(q, k, v, allowed)


class Block(nn.Module):
    """A DiT block (Peebles and Xie 2022): the elements look at each other, then each thinks by itself."""

    def __init__(self, D: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.mix = nn.Linear(D, 3 * D, bias=False), nn.Linear(D, D, bias=False)
        self.up, self.down = nn.Linear(D, 4 * D, bias=False), nn.Linear(4 * D, D, bias=False)
        self.adapt = zeros(D, 6 * D)  # the noise level -> a shift, a scale and a gate for each half of the block

    def forward(self, h: Tensor, level: Tensor, cache: list[Tensor]) -> Tensor:
        """`cache` holds the keys and values of the tokens that came before h; those of h are added to it.

        If it is empty, h is the noisy layout, whose tokens all see each other. Later tokens see only backwards.
        """
        shift1, scale1, gate1, shift2, scale2, gate2 = self.adapt(level).float().chunk(6, -1)  # (B, 1, D) each
        qkv = self.qkv(modulate(h, shift1, scale1))  # (B, N, 3D)
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # (B, heads, N, D / heads) each
        allowed = None
        if cache:
            k, v = torch.cat([cache[0], k], 2), torch.cat([cache[1], v], 2)
            allowed = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=h.device).tril(cache[0].shape[2])
        cache[:] = k, v
        h = torch.addcmul(h, gate1, self.mix(attend(q, k, v, allowed).transpose(1, 2).flatten(2)))  # (B, N, D)
        return torch.addcmul(h, gate2, self.down(F.gelu(self.up(modulate(h, shift2, scale2)))))


class DolfinAR(nn.Module):
    """The denoiser (Figure 1b). Its input is 2N tokens: the noisy layout, then one question about each element.

        x_1 x_2 x_3 | (x_1, nothing) (x_2, noise_1) (x_3, noise_2)      ->      noise_1 noise_2 noise_3

    Who may attend to whom:     x_1 x_2 x_3  q_1 q_2 q_3
                        any x    #   #   #    .   .   .
                          q_1    #   #   #    #   .   .
                          q_2    #   #   #    #   #   .
                          q_3    #   #   #    #   #   #

    Departure: the paper appends the bare noise_1, noise_2, ... We add the element that is being asked about, and
    send the questions through the last `causal_layers` only. The layers below read the layout once, for all of them.
    """

    codes: Tensor
    nowhere: Tensor

    def __init__(self, cfg: Config, schema: data.Schema) -> None:
        super().__init__()
        self.cfg, self.schema, D = cfg, schema, cfg.width
        self.schedule = Schedule(cfg.schedule, cfg.timesteps)
        self.register_buffer("codes", class_codes(len(schema.labels)), persistent=False)
        # The box of an empty slot is a dot in a corner, in nobody's way: by default, where reading order ends.
        self.register_buffer("nowhere", torch.tensor([1.0, 1, schema.lines, schema.lines]), persistent=False)
        self.embed = nn.Linear(16 + 16 + 16 * cfg.hints, D)  # the token, a flag for each known entry, the hints
        self.position = nn.Parameter(0.2 * torch.randn(schema.slots, D))
        self.time = nn.Sequential(nn.Linear(64, D), nn.SiLU(), nn.Linear(D, D), nn.SiLU())
        self.blocks = nn.ModuleList(Block(D, cfg.heads) for _ in range(cfg.layers))
        self.feed, self.adapt, self.head = nn.Linear(16, D), zeros(D, 2 * D), zeros(D, 16)

    def look(self, x_t: Tensor, t: Tensor, known: Tensor) -> tuple[Tensor, Tensor, list[list[Tensor]]]:
        """Read the first N tokens: (what each question starts from, the embedded level, each causal layer's cache)."""
        # One number is a poor input, so t goes in as sines of many speeds: the fast ones tell near levels apart.
        angles = t[:, None, None] / self.cfg.timesteps * 10 ** torch.linspace(-0.5, 1.7, 32, device=t.device)
        level = self.time(torch.cat([angles.sin(), angles.cos()], -1))  # (B, 1, D) the only global condition
        boxes = x_t[..., BOX] / self.cfg.box_scale**0.5  # stretched boxes would drown the rest: undo half of it
        inputs = [boxes, x_t[..., 4:], known.float()]
        if self.cfg.hints:  # known entries are clean: fade them as the others have faded, to compare like with like
            inputs.append(hints(torch.where(known, self.schedule.a[t] * x_t, x_t), self.schedule.s[t], self))
        h = self.embed(torch.cat(inputs, -1)) + self.position  # (B, N, D)
        # Mixed precision in the blocks only: bfloat16 has under three digits, too few for coordinates going in or out.
        with torch.autocast(h.device.type, torch.bfloat16, enabled=data.fast_bfloat16(h.device)):
            for block in list(self.blocks)[: -self.cfg.causal_layers]:
                h = block(h, level, [])
            questions, caches = h, [list[Tensor]() for _ in range(self.cfg.causal_layers)]
            for block, cache in zip(list(self.blocks)[-len(caches) :], caches, strict=True):
                h = block(h, level, cache)
        return questions, level, caches

    def answer(self, questions: Tensor, before: Tensor, t: Tensor, level: Tensor, caches: list[list[Tensor]]) -> Tensor:
        """Answer the next M questions, (B, M, D), each told the noise of the element `before` it, (B, M, 16)."""
        # Departure. The true noise, with x_t, gives the earlier elements away exactly, so in training the network
        # learns to trust it. In sampling it gets its own guesses, and at high noise those are the *average* page:
        # trusting them drags every sample towards it (the paper's FID nearly doubles). So we feed back only once the
        # composition is settled, when all that is left to agree on is where the edges lie.
        h = questions + self.feed(before * (self.schedule.s[t] <= self.cfg.feedback_below))
        with torch.autocast(h.device.type, torch.bfloat16, enabled=data.fast_bfloat16(h.device)):
            for block, cache in zip(list(self.blocks)[-len(caches) :], caches, strict=True):
                h = block(h, level, cache)
        return self.head(modulate(h, *self.adapt(level).chunk(2, -1)))

    def forward(self, x_t: Tensor, t: Tensor, known: Tensor, noise: Tensor) -> Tensor:
        """Algorithm 1 as one pass: shifted by a slot and masked, element i sees the true noise of those before it.

        Departure: the paper updates the weights after each element. We add up the N losses and update once.
        """
        questions, level, caches = self.look(x_t, t, known)
        return self.answer(questions, F.pad(noise * ~known, (0, 0, 1, -1)), t, level, caches)  # (B, N, 16)


def clean_estimate(model: DolfinAR, x_t: Tensor, t: Tensor, output: Tensor) -> Tensor:
    """The x_0 that the network's output implies, given x_t = a x_0 + s noise.

    From the noise:  x_0 = (x_t - s noise) / a.      From v = a noise - s x_0:  a x_t - s v = (a^2 + s^2) x_0 = x_0.
    """
    a, s = model.schedule.a[t], model.schedule.s[t]
    return a * x_t - s * output if model.cfg.predict == "v" else (x_t - s * output) / a


def hints(x_t: Tensor, s: Tensor, model: DolfinAR) -> Tensor:
    """(B, N, 16) facts about each element's neighbours, measured against the noise s.

    Departure. Two edges that differ by about the noise are probably one line, and boxes that overlap by more are
    probably misplaced. A Transformer needs long to learn such tiny differences of large numbers, so we take them for
    it. They are only inputs: what to make of them (nothing, for photographs) is learned.
    """
    x, y, w, h = boxes_of(x_t, model)
    # (B, 4, N) left, top, right and bottom, scaled so that at every level the noise moves an edge by about 1/2.
    edges = torch.stack([x, y, x + w, y + h], 1) * (model.cfg.box_scale / s)
    if model.schema.lines:
        return segment_hints(edges)
    # Lining up. Left edges at 10, 11 and 50: the first has a crowd of nearly 2, and is pulled about half way to 11.
    guides = torch.cat([edges, (edges[:, :2] + edges[:, 2:]) / 2], 1)  # (B, 6, N) the edges and two centre lines
    gap = guides[:, :, None] - guides[..., None]  # (B, 6, N, N) from a guide of box i to the same guide of box j
    near = (gap.square().clamp(max=200) / -6).exp()  # 1 if they line up, 0 if far apart (clamped: denormals are slow)
    crowd = near.sum(-1)  # (B, 6, N) how many guides share this line...
    pull = (near * gap).sum(-1) / crowd  # ...and the way to their mean
    # Keeping apart. Each box that overlaps box i pushes on the side by which i would get clear soonest.
    depth = edges[:, 2:, None] - edges[:, :2, :, None]  # (B, 2, N, N) how far j reaches past i's left, and top
    depth = torch.cat([depth, depth.mT], 1)  # ...and past its right, and bottom. They overlap if all four are positive
    least = depth.amin(1, keepdim=True)  # the shortest way out
    others = 1 - torch.eye(x.shape[1], device=x.device)
    push = (F.softplus(least.clamp(min=-20)) * others * (depth == least)).sum(-1)  # (B, 4, N) pressure on each side
    return torch.cat([pull, crowd.log(), push.log1p()], 1).mT


def segment_hints(edges: Tensor) -> Tensor:
    """The same crowd and pull for segments, whose ends meet in x and y at once, and either end with either."""
    ends = torch.cat(edges.chunk(2, 1), 2)  # (B, 2, 2N)
    near = torch.cdist(ends.mT, ends.mT, compute_mode="donot_use_mm_for_euclid_dist").square_()  # (B, 2N, 2N)
    near = near.clamp_(max=200).mul_(-1 / 4).exp_()
    crowd = near.sum(1, keepdim=True)
    facts = torch.cat([ends @ near / crowd - ends, crowd.log()], 1)  # (B, 3, 2N)
    return F.pad(torch.cat(facts.chunk(2, 2), 1).mT, (0, 10))  # (B, N, 6), padded to 16


# ---- 5. The loss -----------------------------------------------------------------------------------------------------


def diffusion_loss(model: DolfinAR, network: Any, x0: Tensor, known: Tensor, rng: torch.Generator) -> Tensor:
    """Noise each layout to some level and ask what the noise was. (`network` is `model`, perhaps compiled.)"""
    cfg, schedule, B = model.cfg, model.schedule, len(x0)
    # Levels 1 to T, spread evenly over the batch from a random start: the same mean as B draws, with less scatter.
    spread = (torch.arange(B, device=x0.device) + torch.rand(1, generator=rng, device=x0.device)) / B
    t = 1 + (spread * cfg.timesteps).long().clamp(max=cfg.timesteps - 1)  # (B,)
    noise = torch.randn(x0.shape, generator=rng, device=x0.device)
    # Conditions (Section 2.1) are one line: known entries stay clean. Empty slots get noise like any other, or the
    # network could spot them for free and would never learn to decide how many elements a page has.
    x_t = torch.where(known, x0, schedule.add_noise(x0, t, noise))
    output = network(x_t, t, known, noise)

    # Departure: predict v = a noise - s x_0 (Salimans and Ho 2022). At high noise, "the noise" is nearly x_t itself,
    # so a small loss says nothing of the page. v is the page at high noise and the noise at low: always the hard part.
    target = schedule.a[t] * noise - schedule.s[t] * x0 if cfg.predict == "v" else noise
    loss = (output - target) ** 2  # Equation 3
    if cfg.focus:  # Departure: at low noise, a class sign or an empty slot is settled, and its exact noise is no use
        filled = (x0[..., CLASS] != model.codes[0]).any(-1, keepdim=True)
        loss = torch.where(filled & (torch.arange(16, device=x0.device) < 4), loss, schedule.s[t] ** 2 * loss)
    return (loss * ~known).mean()


def make_batch(rows: Tensor, model: DolfinAR, rng: torch.Generator, warp: float = 0.0) -> tuple[Tensor, Tensor]:
    """Training rows -> clean tokens, and the mask of the entries that count as given. Both are (B, N, 16)."""
    rows = data.orient(data.augment(rows, warp, model.schema.lines, rng))
    if model.cfg.sort:  # Departure: in reading order, "what is above me?" is just the slot before
        rows = rows.take_along_dim(data.order(rows), 1)
    given = data.hide(rows, model.cfg.conditions, rng)
    index = data.order(given)  # given elements go where sampling will put them, which cannot depend on the unknown
    return encode(rows.take_along_dim(index, 1), model), ~encode(given.take_along_dim(index, 1), model).isnan()


# ---- 6. Sampling -----------------------------------------------------------------------------------------------------


def predict(model: DolfinAR, x_t: Tensor, t: Tensor, known: Tensor, limit: Tensor) -> Tensor:
    """Algorithm 2: guess the elements in turn, feeding each one's noise to the next. Returns the estimate of x_0.

    The paper runs the whole network on the whole sequence N times. But a token's keys and values never change once
    it has been read, so we keep them, and each turn computes a single new token.
    """
    questions, level, caches = model.look(x_t, t, known)
    noise, x0 = torch.zeros_like(x_t[:, :1]), []
    for question, x, given in zip(questions.split(1, 1), x_t.split(1, 1), known.split(1, 1), strict=True):
        output = model.answer(question, noise, t, level, caches)  # (B, 1, 16)
        x0.append(clean_estimate(model, x, t, output).clamp(-limit, limit))  # Departure: no token lies outside
        noise = (x - model.schedule.a[t] * x0[-1]) / model.schedule.s[t] * ~given
    return torch.cat(x0, 1)


def ddim_step(schedule: Schedule, x0: Tensor, x_t: Tensor, t: Tensor, u: Tensor, eta: float, z: Tensor) -> Tensor:
    """Noise the estimate x_0 to level u: partly with the noise that it implies, and partly with fresh noise z.

        x_u = a_u x_0 + s_u (sqrt(1 - fresh) noise + sqrt(fresh) z),      fresh = eta^2 (1 - r)

    This is Equation 12 of DDIM (Song et al. 2020). At eta = 0 nothing is random; at 1, it is a DDPM step.
    """
    noise = (x_t - schedule.a[t] * x0) / schedule.s[t]
    fresh = eta**2 * (1 - schedule.kept(t, u))
    return schedule.add_noise(x0, u, (1 - fresh).sqrt() * noise + fresh.sqrt() * z)


@torch.no_grad()
def denoise(model: DolfinAR, given: Tensor, cfg: Config, rng: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    """Walk from pure noise to clean tokens: estimate x_0, noise that to a slightly lower level, and ask again.

    `given` is (B, N, 16), NaN where the model chooses. Yields, after each step, the tokens and the estimate.
    """
    schedule, known = model.schedule, ~given.isnan()
    randn = partial(torch.randn, given.shape, generator=rng, device=given.device)
    limit = torch.tensor([cfg.box_scale] * 4 + [1.0] * 12, device=given.device)
    labelled, sized = (known[..., part].all((1, 2), keepdim=True) for part in (CLASS, SIZE))  # (B, 1, 1) each
    x, previous = torch.where(known, given, randn()), None
    for i, (t, u) in enumerate(pairwise(schedule.levels(cfg.sample_steps)[:, None])):  # from level t to a cleaner u
        estimate = predict(model, x, t, known, limit)
        if i == cfg.sample_steps - 1:  # level 0 is the estimate itself
            x = estimate
        elif cfg.sampler == "ddpm":  # with no learned variance, that is DDIM with all its noise
            x = ddim_step(schedule, estimate, x, t, u, 1.0, randn())
        else:
            # Departure: the estimate moves during a long step, and standing still blurs rare pages into common ones.
            # So aim where it is heading, as in DPM-Solver++ (Lu et al. 2022). It costs no extra pass. But given
            # every label, the kind of page is settled, and looking ahead would only scatter the boxes.
            trend = 0 if previous is None else (estimate - previous) * ~labelled
            # Departure: given every size too, only a puzzle is left. Less noise solves it better, with less variety.
            z = randn() * torch.where(sized, cfg.sized_noise, 1.0)
            x = ddim_step(schedule, estimate + cfg.lookahead * trend, x, t, u, cfg.eta, z)
        x, previous = torch.where(known, given, x), estimate
        yield x, estimate


def generate(
    model: DolfinAR, requests: int | Sequence[data.Layout] = 12, complete: bool = False, seed: int = 0, **sampling: Any
) -> list[data.Layout]:
    """Sample this many layouts, or one for each request: a Layout with None wherever the model is to choose.

    A request gets exactly its own elements, or with `complete`, also the rest of the page.
    `sampling` overrides sampler, sample_steps, eta, lookahead or sized_noise.
    """
    cfg, device = replace(model.cfg, **sampling), model.codes.device
    asked, rows = data.conditions(requests, model.schema, complete, trained=cfg.conditions > 0)
    rng, results = torch.Generator(device).manual_seed(seed), []
    for given in rows.to(device).split((4096 if device.type == "cpu" else 65536) // model.schema.slots):
        index = data.order(given)  # as in training, and undone below
        steps = denoise(model, encode(given.take_along_dim(index, 1), model), cfg, rng)
        [(x, _)] = deque(steps, maxlen=1)  # run them all, and keep the last
        results.append(x.take_along_dim(index.argsort(1), 1))
    filled = torch.arange(model.schema.slots) < torch.tensor([len(a) for a in asked])[:, None]
    return data.from_rows(decode(torch.cat(results), model, filled.to(device)), model.schema, asked)


def trajectory(model: DolfinAR, seed: int = 0) -> tuple[list[data.Layout], list[data.Layout]]:
    """One sample after each step: (the noisy layouts, the model's guesses at the finished one)."""
    free = torch.full((1, model.schema.slots, 16), math.nan, device=model.codes.device)
    steps = zip(*denoise(model, free, model.cfg, torch.Generator(free.device).manual_seed(seed)), strict=True)
    noisy, guesses = (data.from_rows(decode(torch.cat(x), model), model.schema) for x in steps)
    return noisy, guesses


def load(path: str | Path | None = None, device: str | None = None) -> DolfinAR:
    """The model in a checkpoint; by default, the one pretrained on PubLayNet."""
    return data.load_model(path, "dolfin_ar", DolfinAR, Config, device)


# ---- 7. Training -----------------------------------------------------------------------------------------------------


class Muon(torch.optim.Optimizer):
    """Departure: Muon (Jordan et al. 2024) steps each weight matrix along its momentum, made orthogonal.

    A gradient is mostly a few loud directions; setting all its singular values to about 1 lets the quiet ones learn
    too. torch.optim.Muon takes one matrix at a time and always in bfloat16, which is many times slower on most CPUs.
    """

    def __init__(self, matrices: Iterable[Tensor]) -> None:
        groups: dict[torch.Size, list[Tensor]] = {}
        for p in matrices:
            groups.setdefault(p.shape, []).append(p)  # matrices of one shape are stepped together
        super().__init__([{"params": group} for group in groups.values()], {"lr": 0.0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            params, (rows, columns) = group["params"], group["params"][0].shape
            grad = torch.stack([p.grad for p in params])
            momentum = self.state[params[0]].setdefault("momentum", torch.zeros_like(grad)).lerp_(grad, 0.05)
            x = grad.lerp(momentum, 0.95)  # Nesterov's momentum
            x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)  # all singular values are now below 1
            x = (x.mT if rows > columns else x).to(torch.bfloat16 if data.fast_bfloat16(x.device) else x.dtype)
            for _ in range(5):  # Newton-Schulz: each singular value z becomes 3.4445 z - 4.775 z^3 + 2.0315 z^5
                gram = x @ x.mT
                x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            for p, update in zip(params, x.mT if rows > columns else x, strict=True):
                p.mul_(1 - 0.05 * group["lr"])  # weight decay
                p.add_(update, alpha=-group["lr"] * 0.2 * max(rows, columns) ** 0.5)  # as large as an AdamW step


def train(run: data.Run, dataset: data.Dataset) -> DolfinAR:
    """Train, and return the running average of the weights: it samples better than those of any one step."""
    cfg, device, size = run.cfg, run.device, len(dataset.train)
    cfg.batch = cfg.batch or min(128, max(8, 2048 // dataset.schema.slots)) * (4 if device.type == "cuda" else 1)
    if not cfg.steps and not cfg.minutes:  # a small set is learned sooner, and after that only memorised
        steps = min(5400, max(1000, 60 * size**0.5 * max(1, dataset.schema.slots / 16)))
        slow = 1 if device.type == "cuda" else max(1, cfg.width / 256) ** 3  # and on a CPU, a wide network gets fewer
        cfg.steps = math.ceil(steps / slow)
    warp = cfg.augment * min(0.2, 100 / size)
    # The whole set lives on the device, so a step has no Python work for each layout and never waits for the host.
    rows, held_out = (data.to_rows(part, dataset.schema).to(device) for part in (dataset.train, dataset.val[:256]))

    model = DolfinAR(cfg, dataset.schema).to(device)
    average = copy.deepcopy(model).requires_grad_(False)
    weights, averaged = list[Tensor](model.parameters()), list[Tensor](average.parameters())
    matrices = [p for name, p in model.blocks.named_parameters() if "adapt" not in name and cfg.optimiser == "muon"]
    others = [p for p in weights if all(p is not m for m in matrices)]
    # The paper gives only AdamW's learning rate. As in DiT, it has no weight decay; the betas suit a short run.
    optimisers: dict[str, Any] = {"adamw": torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=0, fused=True)}
    optimisers |= {"muon": Muon(matrices)} if matrices else {}
    run.start(dataset, network=model, weights=average, **optimisers)  # on --resume, this restores all of them

    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")  # TF32, for what autocast leaves in float32
    # Under torchrun, each process draws its own batches and the gradients are averaged on the way back.
    network: Any = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False) if run.world > 1 else model
    # "reduce-overhead" replays CUDA graphs: launching many small kernels is what bounds a small network on a GPU.
    network = torch.compile(network, mode="reduce-overhead") if run.compile else network

    def held_out_loss() -> float:
        rng = torch.Generator(device).manual_seed(0)  # the same noise every time, so that the curve is smooth
        return diffusion_loss(average, average, *make_batch(held_out, average, rng), rng).item()

    for done in run.steps(held_out_loss, preview=lambda: generate(average, 8)):  # it reports and saves between steps
        pick = torch.randint(size, (cfg.batch,), generator=run.rng, device=device)
        loss = diffusion_loss(model, network, *make_batch(rows[pick], model, run.rng, warp), run.rng)
        model.zero_grad()
        loss.backward()
        for optimiser in optimisers.values():
            for group in optimiser.param_groups:  # warm up, hold, then (departure) fall in a straight line to zero
                group["lr"] = cfg.lr * min(1, (run.step + 1) / 30, (1 - done) / max(cfg.decay, 1e-9))
            optimiser.step()
        with torch.no_grad():  # Departure: average the weights, over about the last twentieth of the run so far
            torch._foreach_lerp_(averaged, weights, min(1.0, 20 / (run.step + 1)))
        run.losses.append(loss.detach())
    return average


# ---- 8. The command line ---------------------------------------------------------------------------------------------


def begin(args: Any) -> tuple[data.Run, data.Dataset]:
    """The run that a command line asks for, and its data."""
    run = data.Run("dolfin_ar", Config, PAPER, args, dataset="synthetic")
    dataset = data.load(run.source, run.cfg.slots)
    if dataset.schema.lines and args.conditions is None and not args.resume:
        run.cfg.conditions = 0.0  # segments have no labels or sizes to give
    return run, dataset


def main() -> None:
    args = data.arguments(__doc__, Config, sampling=["sampler", "sample_steps", "eta", "lookahead", "sized_noise"])
    if args.command == "sample":
        model = load(args.checkpoint, args.device)
        data.sample_command("dolfin_ar", args, model.schema, partial(generate, model))
        return
    run, dataset = begin(args)
    model = train(run, dataset)
    if run.rank == 0:
        cfg, weights = run.cfg, sum(p.numel() for p in model.parameters())
        work = 1 if run.device.type == "cuda" else weights * dataset.schema.slots * cfg.sample_steps
        metrics.evaluate(partial(generate, model, seed=cfg.seed), dataset, run.out, cfg.conditions > 0, work)
        data.draw_trajectory(*trajectory(model), run.out / "trajectory.png", dataset.schema.labels)


def cli() -> None:
    data.run_command(main)


if __name__ == "__main__":
    cli()
