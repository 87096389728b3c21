"""Dolfin-AR: diffusion on layouts, one element at a time (Wang et al. 2023, Section 3.3).

As in Dolfin, each box is 16 numbers, noise is added to them, and a Transformer learns to say what the noise was; new
pages are made by taking predicted noise away from pure noise, step by step. But Dolfin guesses the noise of all the
elements at once, so each guess must hedge against the others. Dolfin-AR guesses them in turn, and tells each guess the
earlier ones: the second paragraph can line up with where the first *will* be. If diffusion is new to you, read
dolfin.py first. This file is complete without it, and differs in `Block`, `DolfinAR` and `predict`.

    python dolfin_ar.py                          train on synthetic pages, then sample, draw and score
    python dolfin_ar.py --dataset publaynet      the same on real pages (or a file of your own)
    python dolfin_ar.py --preset paper           the paper's own settings, on the same code
    python dolfin_ar.py sample                   sample from the pretrained weights, or from --checkpoint FILE
    python dolfin_ar.py sample --labels "title,text,text,figure"

The method: 1 settings, 2 tokens, 3 noising, 4 network, 5 loss, 6 sampling, 7 training.
The errands: 8 starting and saving a run, 9 requests, 10 the command line.
Shapes: B layouts, N tokens in each, D the network's width, T noise levels.
The core is `DolfinAR.forward`, `predict` and `fit`. "Departure" marks what the paper does not do.
"""

import copy
import math
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:  # run from a folder, or installed as the package `minlayout`
    import data
    import metrics
else:
    from . import data, metrics

NAME = Path(__file__).stem  # a copy of this file is another model, with runs and weights of its own

# ---- 1. Settings -----------------------------------------------------------------------------------------------------


@dataclass(frozen=True)
class Config:
    """Every field is also a flag. The defaults learn fastest on a laptop; PAPER, below, has the paper's values."""

    # The network
    layers: int = data.setting(4, "Transformer layers", 1, 64)
    causal_layers: int = data.setting(2, "how many of them, the last, go element by element", 1, 64)
    feedback_below: float = data.setting(1.0, "earlier noise is fed back only up to this noise s; 1 is always", 0, 1)
    width: int = data.setting(128, "numbers that stand for an element inside the network", 4, 4096)
    heads: int = data.setting(4, "attention heads", 1, 64)
    mlp: int = data.setting(2, "how many times wider than that each layer's MLP is", 1, 16)
    hints: bool = data.setting(True, "show the network how each edge lies to its neighbours")
    # The tokens
    count_first: bool = data.setting(True, "draw the number of elements first, instead of padding with empty slots")
    slots: int = data.setting(0, "most elements in a layout; 0 follows the data", 0, data.MAX_ELEMENTS)
    box_scale: float = data.setting(4.0, "boxes span +-this, against +-1 for the rest of a token", 0.1, 100)
    origin: str = data.setting("top", "the corner that places a box: top left or bottom left", "top", "bottom")
    sort: bool = data.setting(True, "take each layout's elements in reading order")
    # The noise and the loss
    schedule: str = data.setting("cosine", "how the noise grows: cosine or linear", "cosine", "linear")
    shift: float = data.setting(4.0, "how far the cosine schedule is moved towards low noise", -10, 10)
    timesteps: int = data.setting(100, "T, the number of noise levels", 30, 1000)
    predict: str = data.setting("v", "what the network outputs: v or noise", "v", "noise")
    focus: bool = data.setting(True, "at low noise, spend the loss on the boxes")
    # Training
    conditions: float = data.setting(0.4, "share of training layouts that are partly given", 0, 1)
    augment: float = data.setting(1.0, "how much layouts are warped; small sets get more", 0, 2)
    optimiser: str = data.setting("muon", "muon or adamw", "muon", "adamw")
    lr: float = data.setting(7e-3, "peak learning rate", 1e-9, 1e9)
    decay: float = data.setting(0.9, "last share of the run, over which the learning rate falls to 0", 0, 1)
    batch: int = data.setting(0, "layouts a step, at their mean length; 0 suits the device and the data", 0, 65536)
    steps: int = data.setting(0, "training steps; 0 suits the size of the data set", 0, 10**9)
    minutes: float = data.setting(0.0, "train by the clock instead of by steps", 0, 10**6)
    seed: int = data.setting(0, "the same seed gives the same run", 0, 2**31)
    # Sampling
    sampler: str = data.setting("ddim", "ddim or ddpm", "ddim", "ddpm")
    sample_steps: int = data.setting(16, "noise levels visited in sampling", 1, 1000)
    eta: float = data.setting(1.0, "fresh noise in a DDIM step: from 0, none, to 1, as much as DDPM", 0, 1)
    early_eta: float = data.setting(0.4, "scales eta in the first steps, where the kind of page is decided", 0, 1)
    late_noise: float = data.setting(0.0, "scales the fresh noise in the last steps, where edges settle", 0, 1)
    lookahead: float = data.setting(0.55, "how far a DDIM step extends the trend of its estimates", 0, 1)
    tries: int = data.setting(8, "most draws for a request whose boxes collide; the best is kept", 1, 1000)

    def __post_init__(self) -> None:
        data.check_settings(self)
        if self.causal_layers > self.layers:
            raise data.Error(f"--causal-layers can be at most --layers, {self.layers}")
        if self.sample_steps > self.timesteps:
            raise data.Error(f"--sample-steps can be at most the number of noise levels, {self.timesteps}")


SAMPLING = ["sampler", "sample_steps", "eta", "early_eta", "late_noise", "lookahead", "tries"]

# The settings that a checkpoint of format 1 lacks. The paper has none of these parts either.
FORMAT_1: dict[str, Any] = dict(mlp=4, count_first=False, shift=2.5)
FORMAT_1 |= dict(early_eta=1.0, late_noise=1.0)

# Sections 2.1, 3.3 and 5.1.2. Its batch of 6,000 and its 96 hours are cut: see `suit`.
PAPER = FORMAT_1 | dict(layers=4, width=512, heads=8, hints=False, box_scale=1.0, origin="bottom")
PAPER |= dict(schedule="linear", predict="noise", causal_layers=4, focus=False, augment=0.0)
PAPER |= dict(optimiser="adamw", lr=1e-4, decay=0.0, eta=0.0, sample_steps=100, lookahead=0.0, tries=1)

# ---- 2. Tokens -------------------------------------------------------------------------------------------------------
# An element is a 4 x 4 token (Section 2.1), which we keep flat. Diffusion treats all its entries alike, as real
# numbers: that is the paper's idea. To append a number of your own, raise TOKEN and edit `to_rows`, `encode`, `decode`
# and `from_rows`. A record's own keys are in `Layout.extra`. Scale the number to [-1, 1], where sampling clips it.
# Write NaN where a request does not give it; in training every slot needs a number, so give an empty one 0.

BOX = slice(0, 4)  # x, y, h, w; for a line segment, its two ends x0, y0, x1, y1 (Section 3.5)
PAGE = slice(4, 8)  # the page's H, W, H, W
CLASS = slice(8, 16)  # the class, as eight signs
TOKEN = 16


def class_codes(classes: int) -> Tensor:
    """(1 + classes, 8) signs: one-hot where that fits in eight, and otherwise binary. Class 0 is "empty"."""
    number = torch.arange(1 + classes)[:, None]
    bits = (number == torch.arange(8)) if classes < 8 else (number >> torch.arange(8)) & 1
    return 2.0 * bits - 1


def to_rows(layouts: Sequence[data.Layout], model: "DolfinAR") -> Tensor:
    """Layouts, or requests, as (B, slots, data.ROW) rows: x, y, w, h, page width, page height, class."""
    return data.to_rows(layouts, model.schema).to(model.device)


def from_rows(rows: Tensor, model: "DolfinAR", requests: Sequence[data.Layout] = ()) -> list[data.Layout]:
    """The way back. Slots of class 0 are left out, and the others keep their order."""
    return data.from_rows(rows, model.schema, requests)


def encode(rows: Tensor, model: "DolfinAR") -> Tensor:
    """Rows -> (B, N, TOKEN) tokens. What is unknown, NaN, stays NaN."""
    x, y, w, h, page_w, page_h, label = rows[..., : data.ROW].unbind(-1)  # (B, N) each; lengths run from 0 to 1
    if model.schema.lines:
        box = torch.stack([x, y, x + w, y + h], -1)
    else:
        y = 1 - y - h if model.cfg.origin == "bottom" else y
        box = torch.stack([x, y, h, w], -1)
    box = torch.where(label[..., None] == 0, model.nowhere, box)
    page = torch.stack([page_h, page_w, page_h, page_w], -1)
    code = model.codes[label.nan_to_num().long()]
    code = code.where(~label[..., None].isnan(), math.nan)
    # Departure: boxes are stretched past [-1, 1]. A hundredth of a page matters, and half a class sign does not.
    box = (2 * box - 1) * model.cfg.box_scale
    return torch.cat([box, 2 * page - 1, code], -1)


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
    likeness = tokens[..., CLASS] @ model.codes.T + model.ruled_out  # (B, N, 1 + classes)
    if filled is not None:
        likeness[..., 0].masked_fill_(filled, -math.inf)
    page = tokens[..., PAGE].unflatten(-1, (2, 2)).mean((1, 2))  # every token holds it twice: take the mean
    page_h, page_w = (page[:, None] / 2 + 0.5).unbind(-1)
    columns = [*boxes_of(tokens, model), page_w, page_h, likeness.argmax(-1).float()]
    return torch.stack(torch.broadcast_tensors(*columns), -1)


def orient(rows: Tensor) -> Tensor:
    """A segment is the same from either end: start from the upper left one. (Boxes already do.)"""
    start, size = rows[..., data.XYWH].chunk(2, -1)
    backwards = size.sum(-1, keepdim=True) < 0
    turned = torch.cat([start + size, -size, rows[..., data.XYWH.stop :]], -1)
    return torch.where(backwards, turned, rows)


def order(rows: Tensor) -> Tensor:
    """(B, N, 1) indices that sort each layout by what is known of it: down the left column, then down the right.

    Where places are unknown, class and then size decide. So the order in which a user lists elements has no effect.
    """
    x, y, w, h, _, _, label = rows[..., : data.ROW].unbind(-1)
    column = (x > 0.4).float().where(~x.isnan(), 0.5)  # a right column starts near the middle; unknown goes between
    empty = (label == 0).float()
    index = torch.arange(rows.shape[1], device=rows.device).expand(x.shape)
    for key in w, h, label, x, y, column, empty:  # stable sorts, from the weakest key to the strongest
        key = key.nan_to_num(math.inf).gather(1, index)
        index = index.gather(1, key.argsort(dim=1, stable=True))
    return index[..., None]


# ---- 3. Noising ------------------------------------------------------------------------------------------------------


class Schedule(nn.Module):
    """The forward process. At level t, a token is a_t parts data and s_t parts noise, with a_t^2 + s_t^2 = 1.

    Level 0 is the clean layout and level T is all noise. The papers write a_t^2 as alpha_bar_t.
    So x_t = a x_0 + s noise turns along a quarter circle from data to noise. Its velocity is v = a noise - s x_0.
    """

    a: Tensor  # (T + 1, 1, 1), so that a[t] broadcasts over a batch of layouts
    s: Tensor

    def __init__(self, kind: str, T: int, shift: float = 0.0) -> None:
        super().__init__()
        if kind == "linear":  # DDPM's betas were chosen for 1,000 levels: scale them, or level T is not all noise
            beta = torch.linspace(1e-4, 0.02, T, dtype=torch.float64) * 1000 / T
            log_snr = (1 - beta).cumprod(0).logit()  # ln(a^2 / s^2), the signal-to-noise ratio
        else:
            # Departure: the cosine schedule turns at a steady pace, so log_snr = -2 ln tan(angle). Ours is shifted up
            # and a little steeper, to spend more time on noise of a few pixels.
            angle = (torch.arange(T, dtype=torch.float64) + 0.5) / T * math.pi / 2
            log_snr = shift - 2.2 * angle.tan().log()
        log_snr = F.pad(log_snr, (1, 0), value=math.inf)[:, None, None]
        self.register_buffer("a", log_snr.sigmoid().sqrt().float(), persistent=False)
        self.register_buffer("s", (-log_snr).sigmoid().sqrt().float(), persistent=False)

    def add_noise(self, x0: Tensor, t: Tensor, noise: Tensor) -> Tensor:
        """Jump straight to level t: x_t = a_t x_0 + s_t noise (Equation 1)."""
        return self.a[t] * x0 + self.s[t] * noise

    def levels(self, K: int, top: int) -> Tensor:
        """K + 1 of the levels, from `top` down to 0, for sampling. They are closest together at both ends.

        Near T the kind of page is decided, and near 0 the last pixels. The "- i" keeps them distinct.
        """
        i = torch.arange(K + 1, device=self.a.device)
        skipped = (top - K) * (i / K * math.pi / 2).sin() ** 3
        return top - i - skipped.round().long()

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
    if not q.is_cpu:
        return F.scaled_dot_product_attention(q, k, v, allowed)
    scores = q @ k.mT * q.shape[-1] ** -0.5  # (B, heads, queries, keys)
    if allowed is not None:
        scores = scores.masked_fill(~allowed, -math.inf)
    # A CPU is slow along a short last axis, and so is its fused kernel: put the keys first for the softmax.
    return scores.movedim(-1, 0).softmax(0).movedim(0, -1) @ v


class Block(nn.Module):
    """A DiT block (Peebles and Xie 2022): the elements look at each other, then each thinks by itself."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        D, self.heads = cfg.width, cfg.heads
        self.qkv = nn.Linear(D, 3 * D, bias=False)
        self.mix = nn.Linear(D, D, bias=False)
        self.up = nn.Linear(D, cfg.mlp * D, bias=False)
        self.down = nn.Linear(cfg.mlp * D, D, bias=False)
        self.adapt = zeros(D, 6 * D)  # the noise level -> a shift, a scale and a gate for each half of the block

    def forward(self, h: Tensor, level: Tensor, cache: list[Tensor]) -> Tensor:
        """`cache` holds the keys and values of the tokens that came before h; those of h are added to it.

        If it is empty, h is the noisy layout, whose tokens all see each other. Later tokens see only backwards.
        """
        # Mixed precision in the blocks only: bfloat16 has under three digits, too few for coordinates going in or out.
        with torch.autocast(h.device.type, torch.bfloat16, enabled=data.fast_bfloat16(h.device)):
            shift1, scale1, gate1, shift2, scale2, gate2 = self.adapt(level).float().chunk(6, -1)  # (B, 1, D) each
            qkv = self.qkv(modulate(h, shift1, scale1))  # (B, N, 3D)
            q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # (B, heads, N, D / heads) each
            allowed = None
            if cache:
                k, v = torch.cat([cache[0], k], 2), torch.cat([cache[1], v], 2)
                allowed = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=h.device)
                allowed = allowed.tril(cache[0].shape[2])
            cache[:] = k, v
            heard = attend(q, k, v, allowed).transpose(1, 2).flatten(2)  # (B, N, D)
            h = torch.addcmul(h, gate1, self.mix(heard))
            thought = F.gelu(self.up(modulate(h, shift2, scale2)))
            return torch.addcmul(h, gate2, self.down(thought))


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
    ruled_out: Tensor

    def __init__(self, cfg: Config, schema: data.Schema) -> None:
        super().__init__()
        self.cfg, self.schema = cfg, schema
        self.losses: list[float] = []  # one for each step that it was trained
        D = cfg.width
        self.schedule = Schedule(cfg.schedule, cfg.timesteps, cfg.shift)
        self.register_buffer("codes", class_codes(len(schema.labels)), persistent=False)
        # The box of an empty slot is in nobody's way: a dot in the corner where reading order ends.
        nowhere = [1.0, 1, 1, 1] if schema.lines else [1.0, 1, 0, 0]
        self.register_buffer("nowhere", torch.tensor(nowhere), persistent=False)
        never = torch.tensor([cfg.count_first] + [label in schema.unused for label in schema.labels])
        self.register_buffer("ruled_out", torch.where(never, -1e4, 0), persistent=False)  # added to classes' scores

        self.embed = nn.Linear(2 * TOKEN + (HINTS if cfg.hints else 0), D)  # the token, flags for what is known, hints
        self.position = nn.Parameter(0.2 * torch.randn(schema.slots, D))
        if cfg.count_first:
            self.count = nn.Parameter(0.2 * torch.randn(schema.slots, D))
        self.time = nn.Sequential(nn.Linear(64, D), nn.SiLU(), nn.Linear(D, D), nn.SiLU())
        self.blocks = nn.ModuleList(Block(cfg) for _ in range(cfg.layers))
        self.feed = nn.Linear(TOKEN, D)
        self.adapt = zeros(D, 2 * D)
        self.head = zeros(D, TOKEN)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def look(self, x_t: Tensor, t: Tensor, known: Tensor) -> tuple[Tensor, Tensor, list[list[Tensor]]]:
        """Read the first N tokens: (what each question starts from, the embedded level, each causal layer's cache)."""
        cfg, N = self.cfg, x_t.shape[1]
        a, s = self.schedule.a[t], self.schedule.s[t]
        # One number is a poor input, so t goes in as sines of many speeds: the fast ones tell near levels apart.
        speeds = 10 ** torch.linspace(-0.5, 1.7, 32, device=t.device)
        angles = t[:, None, None] / cfg.timesteps * speeds
        level = self.time(torch.cat([angles.sin(), angles.cos()], -1))  # (B, 1, D) it steers every block

        boxes = x_t[..., BOX] / cfg.box_scale**0.5  # stretched boxes would drown the rest: undo half of it
        inputs = [boxes, x_t[..., BOX.stop :], known.float()]
        if cfg.hints:  # known entries are clean: fade them as the others have faded, to compare like with like
            inputs.append(hints(torch.where(known, a * x_t, x_t), s, self))
        h = self.embed(torch.cat(inputs, -1))  # (B, N, D)
        h = h + self.position[:N]
        if cfg.count_first:
            h = h + self.count[N - 1]

        blocks = list(self.blocks)
        for block in blocks[: -cfg.causal_layers]:
            h = block(h, level, [])
        # The questions start from here. The layout itself goes on only to leave its keys and values in the caches.
        questions, caches = h, []
        for block in blocks[-cfg.causal_layers :]:
            caches.append(list[Tensor]())
            h = block(h, level, caches[-1])
        return questions, level, caches

    def answer(self, questions: Tensor, before: Tensor, t: Tensor, level: Tensor, caches: list[list[Tensor]]) -> Tensor:
        """Answer the next M questions, (B, M, D), each told the noise of the element `before` it, (B, M, TOKEN).

        Here lies the method's trade. The true noise, with x_t, gives the earlier elements away exactly, so in training
        the network learns to trust it. In sampling it gets its own guesses, and at high noise those are the *average*
        page. So boxes keep clear of each other, and the pages grow more alike. `feedback_below` lets you measure that.
        """
        fed_back = self.schedule.s[t] <= self.cfg.feedback_below
        h = questions + self.feed(before.where(fed_back, 0))
        for block, cache in zip(list(self.blocks)[-len(caches) :], caches, strict=True):
            h = block(h, level, cache)
        return self.head(modulate(h, *self.adapt(level).chunk(2, -1)))

    def forward(self, x_t: Tensor, t: Tensor, known: Tensor, noise: Tensor) -> Tensor:
        """Algorithm 1 as one pass: shifted by a slot and masked, element i sees the true noise of those before it.

        Departure: the paper updates the weights after each element. We add up the N losses and update once.
        """
        questions, level, caches = self.look(x_t, t, known)
        noise = noise.where(~known, 0)  # a given entry has none
        before = F.pad(noise[:, :-1], (0, 0, 1, 0))  # zeros, noise_1, ..., noise_N-1
        return self.answer(questions, before, t, level, caches)  # (B, N, TOKEN)


def right_answer(model: DolfinAR, x0: Tensor, noise: Tensor, t: Tensor) -> Tensor:
    """What the network should output for x_t = a x_0 + s noise. In the paper, that is the noise.

    Departure: predict v = a noise - s x_0 (Salimans and Ho 2022). At high noise, "the noise" is nearly x_t itself, so
    a small loss says nothing of the page. v is the page at high noise and the noise at low: always the hard part.
    """
    a, s = model.schedule.a[t], model.schedule.s[t]
    return a * noise - s * x0 if model.cfg.predict == "v" else noise


def clean_estimate(model: DolfinAR, x_t: Tensor, t: Tensor, output: Tensor) -> Tensor:
    """The x_0 that the network's output implies, given x_t = a x_0 + s noise.

    From the noise:  x_0 = (x_t - s noise) / a.      From v = a noise - s x_0:  a x_t - s v = (a^2 + s^2) x_0 = x_0.
    """
    a, s = model.schedule.a[t], model.schedule.s[t]
    return a * x_t - s * output if model.cfg.predict == "v" else (x_t - s * output) / a


# Departure: hints. Two edges that differ by about the noise are probably one line, and boxes that overlap by more are
# probably misplaced. A Transformer needs long to learn such tiny differences of large numbers, so we take them for it.
# They are only inputs: what to make of them (nothing, for photographs) is learned. In these functions the batch is
# the last axis, which makes sums over a few neighbours several times faster.

HINTS = 16


def edges_of(tokens: Tensor, s: Tensor, model: DolfinAR) -> Tensor:
    """(4, N, B) left, top, right and bottom, scaled so that noise of size s moves an edge by about 1/2."""
    x, y, w, h = boxes_of(tokens, model)
    edges = torch.stack([x, y, x + w, y + h], 1)
    edges = edges * (model.cfg.box_scale / s)
    return edges.permute(1, 2, 0).contiguous()


def nearness(gap: Tensor) -> Tensor:
    """1 for edges that line up, and 0 for those far apart. (Clamped, because tiny numbers are slow.)"""
    return gap.square().clamp_(max=200).div_(-6).exp_()


def depths(edges: Tensor) -> Tensor:
    """(4, N, N, B) how far box j reaches past box i's left, top, right and bottom. They overlap if all are positive."""
    depth = edges[2:, None] - edges[:2, :, None]
    return torch.cat([depth, depth.transpose(1, 2)])


def hints(tokens: Tensor, s: Tensor, model: DolfinAR) -> Tensor:
    """(B, N, HINTS) what each element lines up with, and what it overlaps."""
    edges = edges_of(tokens, s, model)
    if model.schema.lines:
        return segment_hints(edges)
    # Lining up. Left edges at 10, 11 and 50: the first has a crowd of nearly 2, and is pulled about half way to 11.
    guides = torch.cat([edges, (edges[:2] + edges[2:]) / 2])  # (6, N, B) the edges and two centre lines
    gap = guides[:, None] - guides[:, :, None]  # (6, N, N, B) from a guide of box i to the same guide of box j
    near = nearness(gap)
    crowd = near.sum(2)  # (6, N, B) how many guides share this line...
    pull = (near * gap).sum(2) / crowd  # ...and the way to their mean
    # Keeping apart. Each box that overlaps box i pushes on the side by which i would get clear soonest.
    depth = depths(edges)
    least = depth.amin(0)  # the shortest way out
    others = 1 - torch.eye(len(least), device=least.device)[..., None]
    force = F.softplus(least.clamp(min=-20)) * others
    push = torch.where(depth == least, force, 0).sum(2)  # (4, N, B) the pressure on each side
    return torch.cat([pull, crowd.log(), push.log1p()]).permute(2, 1, 0)


def segment_hints(edges: Tensor) -> Tensor:
    """The same crowd and pull for segments, whose ends meet in x and y at once, and either end with either."""
    ends = torch.cat(edges.chunk(2), 1).mT.contiguous()  # (2, B, 2N)
    gap = ends[..., None, :] - ends[..., None]  # differences first: at low noise, the ends themselves are huge
    near = gap.square().sum(0).clamp_(max=200).div_(-4).exp_()  # (B, 2N, 2N)
    crowd = near.sum(-1)
    pull = (near * gap).sum(-1) / crowd
    facts = torch.stack([*pull, crowd.log()], -1)  # (B, 2N, 3)
    return F.pad(torch.cat(facts.chunk(2, 1), -1), (0, HINTS - 6))


# ---- 5. The loss -----------------------------------------------------------------------------------------------------

Network = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # a model, perhaps compiled


def diffusion_loss(model: DolfinAR, network: Network, x0: Tensor, known: Tensor, rng: torch.Generator) -> Tensor:
    """Noise each layout to some level, and ask for the `right_answer`: the noise, or v."""
    cfg, schedule, B = model.cfg, model.schedule, len(x0)
    # Levels 1 to T, spread evenly over the batch from a random start: the same mean as B draws, with less scatter.
    start = torch.rand(1, generator=rng, device=x0.device)
    spread = (torch.arange(B, device=x0.device) + start) / B
    t = 1 + (spread * cfg.timesteps).long().clamp(max=cfg.timesteps - 1)  # (B,)
    noise = torch.randn(x0.shape, generator=rng, device=x0.device)
    # Conditions (Section 2.1) are one line: known entries stay clean. Empty slots, if there are any, get noise like
    # the others, or the network could spot them for free and would never learn to decide how long a page is.
    x_t = torch.where(known, x0, schedule.add_noise(x0, t, noise))
    output = network(x_t, t, known, noise)

    target = right_answer(model, x0, noise, t)
    loss = (output - target) ** 2  # Equation 3, for each entry: (B, N, TOKEN)

    label = (x0[..., CLASS] @ model.codes.T).argmax(-1)  # (B, N)
    if cfg.focus:  # Departure: at low noise the page, the class and empty slots are settled. Their noise is no use
        settled = (label[..., None] == 0).repeat(1, 1, TOKEN)
        settled[..., PAGE] = settled[..., CLASS] = True
        loss = torch.where(settled, schedule.s[t] ** 2 * loss, loss)
    return (loss * ~known).mean()


def augment(rows: Tensor, strength: float, lines: bool, rng: torch.Generator) -> Tensor:
    """Departure: vary each layout a little. What touched the border still does, and edges that lined up still do."""
    dice = torch.rand(3, len(rows), 1, 2, generator=rng, device=rows.device)
    u, v, flip = 2 * dice - 1  # (B, 1, 2) each: from -1 to 1, for x and for y
    start, size = rows[..., data.XYWH].chunk(2, -1)
    p = torch.stack([start, start + size])  # (2, B, N, 2) both corners, or both ends
    if lines:  # a drawing fills its frame, so bend it within; and a room in a mirror is still a room
        p = p + strength * p * (1 - p) * (u + v * (2 * p - 1))
        mirrored = (flip[..., 0] < 0) & (strength > 0)
        p[..., 0] = torch.where(mirrored, 1 - p[..., 0], p[..., 0])
    else:  # a page has margins: move each, and stretch all that lies between
        low = p[0].nan_to_num(1).amin(1, keepdim=True)
        high = p[1].nan_to_num(0).amax(1, keepdim=True)
        reach = strength / 4 * (high - low)
        share = (p - low) / (high - low + 1e-9)
        p = p + (1 - share) * u * reach.minimum(low)  # the left and top margins move by u, never off the page...
        p = p + share * v * reach.minimum(1 - high)  # ...and the other two by v
    start, end = p
    return torch.cat([start, end - start, rows[..., data.XYWH.stop :]], -1)


def hide(rows: Tensor, share: float, rng: torch.Generator) -> Tensor:
    """Make training conditions. A `share` of the layouts keep something, by one of four tasks; the rest is NaN."""
    # For each layout: which task it gets, how much of it is kept, and whether its length is told.
    task, amount, length_told = torch.rand(3, len(rows), 1, 1, generator=rng, device=rows.device)
    dice = torch.rand(rows.shape, generator=rng, device=rows.device)  # and one number for each entry
    some = dice < amount
    filled = rows[..., data.LABEL, None] > 0
    labels = torch.zeros_like(some)
    labels[..., data.LABEL] = True
    sizes = labels.clone()
    sizes[..., data.WH] = True
    tasks = [  # how much of the share the tasks take, counted up; and what each keeps
        (0.35, sizes),
        (0.6, labels),
        (0.9, filled & some[..., :1]),  # some whole elements
        (1.0, torch.where(filled, some, length_told < 0.5)),  # any mix of entries, and perhaps which slots are empty
    ]
    known = torch.zeros_like(some)
    for end, kept in reversed(tasks):  # so that the first task whose end lies past the number has the last word
        known = torch.where(task < end * share, kept, known)
    with_page = dice[:, :1, data.PAGE.start, None] < 0.75  # three in four also give the page
    known[..., data.PAGE] = (task < share) & with_page
    return rows.where(known, math.nan)


def make_batch(rows: Tensor, model: DolfinAR, rng: torch.Generator, warp: float = 0.0) -> tuple[Tensor, Tensor]:
    """Training rows -> clean tokens, and the mask of the entries that count as given. Both are (B, N, TOKEN)."""
    rows = orient(augment(rows, warp, model.schema.lines, rng))
    if model.cfg.sort:
        rows = rows.take_along_dim(order(rows), 1)
    given = hide(rows, model.cfg.conditions, rng)
    # If the first slot always held the topmost box, a label there would give its place away, and a user's list would be
    # read as an order. So sort again, by what is given and nothing else, as sampling will.
    index = order(given)
    rows, given = rows.take_along_dim(index, 1), given.take_along_dim(index, 1)
    return encode(rows, model), ~encode(given, model).isnan()


# ---- 6. Sampling -----------------------------------------------------------------------------------------------------


def predict(model: DolfinAR, x_t: Tensor, t: Tensor, known: Tensor, limit: Tensor) -> Tensor:
    """Algorithm 2: guess the elements in turn, feeding each one's noise to the next. Returns the estimate of x_0.

    The paper runs the whole network on the whole sequence N times. But a token's keys and values never change once
    it has been read, so we keep them, and each turn computes a single new token.
    """
    questions, level, caches = model.look(x_t, t, known)
    noise, estimates = torch.zeros_like(x_t[:, :1]), []
    for i in range(x_t.shape[1]):
        x, given = x_t[:, i, None], known[:, i, None]  # (B, 1, TOKEN)
        output = model.answer(questions[:, i, None], noise, t, level, caches)
        x0 = clean_estimate(model, x, t, output).clamp(-limit, limit)  # Departure: no token lies outside
        noise = (x - model.schedule.a[t] * x0) / model.schedule.s[t]
        noise = noise.where(~given, 0)
        estimates.append(x0)
    return torch.cat(estimates, 1)


def ddim_step(schedule: Schedule, x0: Tensor, x_t: Tensor, t: Tensor, u: Tensor, eta: Tensor, z: Tensor) -> Tensor:
    """Noise the estimate x_0 to level u: partly with the noise that it implies, and partly with fresh noise z.

        x_u = a_u x_0 + s_u (sqrt(1 - fresh) noise + sqrt(fresh) z),      fresh = eta^2 (1 - r)

    This is Equation 12 of DDIM (Song et al. 2020). At eta = 0 nothing is random; at 1, it is a DDPM step.
    """
    noise = (x_t - schedule.a[t] * x0) / schedule.s[t]
    fresh = eta**2 * (1 - schedule.kept(t, u))
    return schedule.add_noise(x0, u, (1 - fresh).sqrt() * noise + fresh.sqrt() * z)


def rough_start(model: DolfinAR, rough: Tensor, roughness: float, noise: Tensor) -> tuple[Tensor, int]:
    """Departure: a rough layout is a noisy one. To tidy it, join the walk at the level that is as noisy: (x_t, t)."""
    a, s = model.schedule.a, model.schedule.s
    blur = s / a / (2 * model.cfg.box_scale)  # each level's noise, in pages
    top = min(int((blur < roughness).sum()), model.cfg.timesteps)  # the first level that blurs as much
    noise[..., BOX] = 0  # the boxes have theirs already
    return a[top] * rough.nan_to_num() + s[top] * noise, top


@torch.inference_mode()
def denoise(
    model: DolfinAR, given: Tensor, cfg: Config, rng: torch.Generator, roughness: float = 0.0
) -> Iterator[tuple[Tensor, Tensor]]:
    """Walk from pure noise to clean tokens: estimate x_0, noise that to a slightly lower level, and ask again.

    `given` is (B, N, TOKEN), NaN where the model chooses. Yields, after each step, the tokens and the estimate.
    """
    schedule, known = model.schedule, ~given.isnan()
    randn = partial(torch.randn, given.shape, generator=rng, device=given.device)
    limit = torch.ones(TOKEN, device=given.device)
    limit[BOX] = cfg.box_scale
    x, top = randn(), cfg.timesteps
    if roughness:
        x, top = rough_start(model, given, roughness, x)
        known[..., BOX] = False
    x, previous = torch.where(known, given, x), None
    levels = schedule.levels(min(cfg.sample_steps, top), top)[:, None]
    for step, (t, u) in enumerate(pairwise(levels), 1):  # from level t to a cleaner u
        early, late = schedule.s[u] > 0.7, schedule.s[u] < 0.12
        estimate = predict(model, x, t, known, limit)
        if step == len(levels) - 1:  # level 0 is the estimate itself
            x = estimate
        elif cfg.sampler == "ddpm":  # with no learned variance, that is DDIM with all its noise
            x = ddim_step(schedule, estimate, x, t, u, x.new_ones(1), randn())
        else:
            # Departure: the estimate moves during a long step, and standing still blurs rare pages into common ones.
            # So aim where it is heading, as in DPM-Solver++ (Lu et al. 2022). It costs no extra pass.
            trend = 0 if previous is None else estimate - previous
            # Departure: early on, fresh noise washes out rare pages; at the end, it shakes edges that had lined up.
            eta = cfg.eta * torch.where(early, cfg.early_eta, 1.0)
            z = randn() * torch.where(late, cfg.late_noise, 1.0)
            x = ddim_step(schedule, estimate + cfg.lookahead * trend, x, t, u, eta, z)
        x, previous = torch.where(known, given, x), estimate
        yield x, estimate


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
            params, lr = group["params"], group["lr"]
            grad = torch.stack([p.grad for p in params])
            momentum = self.state[params[0]].setdefault("momentum", torch.zeros_like(grad))
            momentum.lerp_(grad, 0.05)
            updates = orthogonal(grad.lerp(momentum, 0.95))  # Nesterov's momentum
            for p, update in zip(params, updates, strict=True):
                p.mul_(1 - 0.05 * lr)  # weight decay
                p.add_(update, alpha=-lr * 0.2 * max(p.shape) ** 0.5)  # as large as an AdamW step


def orthogonal(x: Tensor) -> Tensor:
    """A stack of matrices, with every singular value moved to about 1."""
    tall = x.shape[1] > x.shape[2]
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)  # all singular values are now below 1
    x = x.mT if tall else x
    x = x.bfloat16() if data.fast_bfloat16(x.device) else x
    for _ in range(5):  # Newton-Schulz: each singular value z becomes 3.4445 z - 4.775 z^3 + 2.0315 z^5
        gram = x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, factor, x, beta=3.4445)
    return x.mT if tall else x


def make_optimisers(network: DolfinAR) -> dict[str, torch.optim.Optimizer]:
    """Muon for the blocks' matrices, and AdamW for the rest."""
    matrices = []
    if network.cfg.optimiser == "muon":
        matrices = [p for name, p in network.blocks.named_parameters() if "adapt" not in name]
    others = [p for p in network.parameters() if all(p is not m for m in matrices)]
    # The paper gives only AdamW's learning rate. As in DiT, it has no weight decay; the betas suit a short run.
    adamw = torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=0, fused=True)
    return {"adamw": adamw, "muon": Muon(matrices)} if matrices else {"adamw": adamw}


def learning_rate(cfg: Config, step: int, done: float) -> float:
    """Warm up, hold, then (departure) fall in a straight line to zero. `done` is the share of the run so far."""
    warm_up = (step + 1) / 30
    cool_down = (1 - done) / cfg.decay if cfg.decay else 1.0
    return cfg.lr * min(1.0, warm_up, cool_down)


def by_length(layouts: Sequence[data.Layout], model: DolfinAR) -> dict[int, Tensor]:
    """For each number of tokens n, the (layouts, n, ROW) rows that have so many.

    Departure: count first. The paper pads every layout with empty slots, and diffusion decides which stay so. We
    compute no padding: a batch has one length, and `sample` draws a length from the training set's before it starts.
    """
    rows = to_rows(layouts, model)
    if not model.cfg.count_first:
        return {model.schema.slots: rows}
    counts = torch.tensor([len(a) for a in layouts])
    return {n: rows[counts == n, :n] for n in counts.unique().tolist()}


def fit(model: DolfinAR, dataset: data.Dataset, out: Path | None, state: dict[str, Any], compile: bool = False) -> None:
    """The training loop. `state` is that of the run so far, if this resumes one; `out` is where to save it.

    The optimisers move a copy, `network`. Departure: `model` follows it as a running average, which samples better.
    """
    cfg, device = model.cfg, model.device
    # The whole set lives on the device, so a step has no Python work for each layout and never waits for the host.
    pools = by_length(dataset.train, model)
    lengths = [n for n in reversed(pools) for _ in range(len(pools[n]))]  # of every layout, the longest first
    tokens = cfg.batch * sum(lengths) / len(lengths)  # in a step
    warp = cfg.augment * min(0.2, 100 / len(lengths))

    network = copy.deepcopy(model).requires_grad_()
    optimisers = make_optimisers(network)
    parts: dict[str, Any] = {"network": network, **optimisers}
    for name in parts.keys() & state.keys():
        parts[name].load_state_dict(state[name])
    weights, averaged = list[Tensor](network.parameters()), list[Tensor](model.parameters())
    forward = torch.compile(network) if compile else network
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")  # TF32, for what autocast leaves in float32
    # Under torchrun each process draws its own batches, and only the first reports and saves.
    if data.PROCESSES > 1:
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")

    step, seconds = state.get("step", 0), state.get("seconds", 0.0)
    history = state.get("history", [])  # for each report: the step, the mean loss and the held-out loss
    done = share_done(cfg, step, seconds)
    began, report_at = time.monotonic() - seconds, 0.0
    rng, losses, stop = torch.Generator(device), [], False
    data.say(f"Training {sum(map(torch.numel, weights)) / 1e6:.2f} M weights on {device}, from step {step}")
    with data.interruptions() as interrupted:
        while done < 1 and not stop:
            # A step's random numbers depend on its number alone, so a resumed run draws the same ones.
            rng.manual_seed(zlib.crc32(f"{cfg.seed} {data.RANK}".encode()) + step)

            # A batch holds layouts of one length, and more of them if they are short. Striding along the sorted
            # lengths by the golden ratio visits each as often as it occurs, with no runs of short ones or long ones.
            n = lengths[int(step * 0.618034 % 1 * len(lengths))]
            size = min(math.ceil(tokens / n), 3 * cfg.batch)
            pick = torch.randint(len(pools[n]), (size,), generator=rng, device=device)
            x0, known = make_batch(pools[n][pick], network, rng, warp)

            loss = diffusion_loss(network, forward, x0, known, rng)
            network.zero_grad()
            loss.backward()
            if data.PROCESSES > 1:  # every process takes the mean of all their gradients
                for p in weights:
                    dist.all_reduce(p.grad.div_(data.PROCESSES))  # type: ignore[union-attr]
            for optimiser in optimisers.values():
                for group in optimiser.param_groups:
                    group["lr"] = learning_rate(cfg, step, done)
                optimiser.step()
            with torch.no_grad():  # the average looks back over about the last twentieth of the run so far
                torch._foreach_lerp_(averaged, weights, min(1.0, 20 / (step + 1)))
            if data.RANK == 0:
                losses.append(loss.detach())  # it stays on the device until the next report

            step, seconds, stop = step + 1, time.monotonic() - began, bool(interrupted)
            if data.PROCESSES > 1:  # agree on the clock, and on stopping
                agreed = torch.tensor([seconds, stop], dtype=torch.float64)
                dist.all_reduce(agreed, dist.ReduceOp.MAX)
                seconds, stop = agreed[0].item(), bool(agreed[1])
            done = share_done(cfg, step, seconds)

            if data.RANK == 0 and (stop or done >= 1 or seconds >= report_at):
                recent, losses = torch.stack(losses), []
                model.losses += recent.tolist()
                history.append([step, recent.mean().item(), held_out_loss(model, dataset)])
                state = {name: part.state_dict() for name, part in parts.items()}
                state.update(step=step, seconds=seconds, history=history, losses=torch.tensor(model.losses))
                save(model, dataset, state, out, done)
                spent = time.monotonic() - began - seconds
                report_at = seconds + max(min(20, 3 + seconds), 10 * spent)  # often at first, and never a burden

    if data.PROCESSES > 1:
        dist.barrier()  # leave together: a process that exits with messages in flight can abort the rest
        dist.destroy_process_group()
    if out and done < 1:
        raise KeyboardInterrupt(f"Saved at step {step:,}. To continue, add: --resume --out {out}")


def share_done(cfg: Config, step: int, seconds: float) -> float:
    return seconds / (60 * cfg.minutes) if cfg.minutes else step / cfg.steps


@torch.no_grad()
def held_out_loss(model: DolfinAR, dataset: data.Dataset) -> float:
    rng = torch.Generator(model.device).manual_seed(0)  # the same noise every time, so that the curve is smooth
    layouts, total = dataset.val[:256], 0.0
    if not layouts:
        return math.nan
    for pool in by_length(layouts, model).values():
        for rows in pool.split(model.cfg.batch):
            x0, known = make_batch(rows, model, rng)
            total += len(rows) * diffusion_loss(model, model, x0, known, rng).item()
    return total / len(layouts)


# ---- 8. Starting and saving a run ------------------------------------------------------------------------------------


def train(
    source: data.Source = "synthetic",
    out: str | Path | None = None,
    init: str | Path | None = None,
    device: str | None = None,
    preset: str = "fast",
    **settings: Any,
) -> DolfinAR:
    """Train on a list of layouts, a name or a path, with any fields of Config. Only with `out` is anything written."""
    folder = Path(out) if out else None
    data.check_out(folder, source)
    model, dataset = begin(source, data.preset(preset, PAPER) | settings, init, device)
    fit(model, dataset, folder, {})
    return model


def suit(cfg: Config, dataset: data.Dataset, device: torch.device) -> Config:
    """Choose the batch and the length of the run, where the user has not."""
    slots, size = dataset.schema.slots, len(dataset.train)
    if not cfg.batch:
        length = sum(map(len, dataset.train)) / size if cfg.count_first else slots
        batch = min(256 if cfg.count_first else 128, max(8, int(2048 / length)))  # about 2,048 tokens
        cfg = replace(cfg, batch=4 * batch if device.type == "cuda" else batch)
    if not cfg.steps and not cfg.minutes:  # a small set is learned sooner, and after that only memorised
        steps = np.clip(36 * size**0.5 * max(1, slots / 16) ** 1.5, 600, 6500)
        if device.type != "cuda" and cfg.width > 256:
            steps /= (cfg.width / 256) ** 3
            data.say(f"So wide a network gets {steps:.0f} steps of {cfg.batch} on a CPU: expect heaps of boxes.")
            data.say("The paper trains with batches of thousands, for days on 8 GPUs. --steps and --batch set both.")
        cfg = replace(cfg, steps=math.ceil(steps))
    return cfg


def begin(
    source: data.Source, settings: dict[str, Any], init: str | Path | None, device: str | None
) -> tuple[DolfinAR, data.Dataset]:
    """A model that is ready to be trained, new or with the weights of `init`, and its data."""
    where, teacher = data.pick_device(device), load(init, "cpu") if init else None
    if teacher:  # its settings, but for those that belong to its data or its run
        inherited = replace(teacher.cfg, slots=0, batch=0, steps=0, minutes=0.0, seed=0)
        settings = asdict(inherited) | settings
    cfg = Config(**settings)
    dataset = data.load(source, cfg.slots)
    data.say(dataset.report)
    schema = replace(dataset.schema, collisions=metrics.usual_collisions(dataset.train))
    if schema.lines and "conditions" not in settings:  # segments have no labels or sizes to give
        cfg = replace(cfg, conditions=0.0)
    if teacher:
        schema = data.keep_numbers(schema, teacher.schema)
    with torch.random.fork_rng(devices=[]):  # leave the caller's random numbers alone
        torch.manual_seed(cfg.seed)
        model = DolfinAR(suit(cfg, dataset, where), schema).requires_grad_(False)
    if teacher:
        if not model.codes[: len(teacher.codes)].equal(teacher.codes):
            raise data.Error("--init: past 7 classes the class codes change, and these weights know only the old ones")
        data.copy_weights(model.state_dict(), teacher.state_dict(), tables=("position", "count"))
    return model.to(where), dataset


def save(model: DolfinAR, dataset: data.Dataset, state: dict[str, Any], out: Path | None, done: float) -> None:
    """Write a checkpoint, report, and draw a few samples. `load` is the way back."""
    saved = {"model": NAME, "config": asdict(model.cfg), "schema": asdict(model.schema)}
    data.save_run(out, saved | {"weights": model.state_dict(), "training": state}, dataset, done)
    if out:
        with data.optional():
            samples = generate(model, 6)
            title = f"Step {state['step']:,}, from {model.schema.name}"
            data.draw({title: samples}, out / "samples.png", model.schema.labels)


def load(path: str | Path | None = None, device: str | None = None) -> DolfinAR:
    """The model in a checkpoint; by default, the pretrained weights that have this file's name."""
    saved = data.read_checkpoint(path or Path(__file__).with_name("pretrained") / f"{NAME}.pt")
    settings = FORMAT_1 | saved["config"] if saved["format"] == 1 else saved["config"]
    with data.rebuilding(saved, NAME):
        model = DolfinAR(Config(**settings), data.Schema(**saved["schema"]))
        model.load_state_dict(saved["weights"])
    model.losses = list(map(float, saved.get("training", {}).get("losses", [])))
    return model.to(data.pick_device(device)).requires_grad_(False)


# ---- 9. Requests -----------------------------------------------------------------------------------------------------


def generate(
    model: DolfinAR,
    requests: data.Requests = 12,
    complete: bool = False,
    seed: int = 0,
    roughness: float = 0.0,
    **how: Any,
) -> list[data.Layout]:
    """Sample this many layouts, or one for each request: a Layout with None wherever the model is to choose.

    A request gets exactly its own elements, or with `complete`, also the rest of the page. With a `roughness`, its
    boxes are taken to be off by about that share of the page, and are tidied. `how` overrides the SAMPLING settings.
    """
    asked = data.check_requests(requests, model.schema, roughness > 0, model.cfg.conditions > 0)
    return list(stream(model, asked, complete or isinstance(requests, int), seed, roughness, **how))


def stream(
    model: DolfinAR, asked: list[data.Layout], complete: bool, seed: int, roughness: float = 0.0, **how: Any
) -> Iterator[data.Layout]:
    """The results for checked requests, in order, as they are finished. One that falls short is drawn again."""
    if roughness:  # a rough layout has settled the kind of page, and overshooting would only move it further
        how = {"lookahead": 0.0} | how
    cfg = replace(model.cfg, **how)
    rng = torch.Generator(model.device).manual_seed(seed)
    for part in data.in_parts(asked, affordable(model, cfg)):
        results, short = list(part), np.full(len(part), math.inf)  # the best so far, and how far each is from usable
        # To complete a request, a random number, its `luck`, picks how long it becomes. Each length is a batch of its
        # own, and many tiny batches are slow. So a short list of requests shares five numbers, and each retry one.
        lucky = 5 if len(part) <= 100 and data.asks(part[0]) else len(part)
        for _ in range(cfg.tries):
            again = np.flatnonzero(short).tolist()
            if not again:
                break
            luck = torch.rand(lucky, generator=rng, device=model.device)
            drawn = sample(model, [part[i] for i in again], luck if complete else None, cfg, rng, roughness)
            shortfalls = metrics.shortfall(drawn, model.schema.collisions)
            for i, result, shortfall in zip(again, drawn, shortfalls, strict=True):
                if shortfall < short[i]:
                    results[i] = result
                    short[i] = shortfall if data.asks(part[i]) else 0  # a free sample is one raw draw
            lucky = 1
        yield from results


def affordable(model: DolfinAR, cfg: Config) -> int:
    """How many layouts this model samples in a few seconds."""
    work = sum(map(torch.numel, model.parameters())) * model.schema.slots * cfg.sample_steps
    return 4000 if model.device.type == "cuda" else min(4000, max(25, 2**40 // work))


def sample(
    model: DolfinAR,
    asked: Sequence[data.Layout],
    luck: Tensor | None,
    cfg: Config,
    rng: torch.Generator,
    rough: float,
) -> list[data.Layout]:
    """One draw for each request, with exactly its own elements; or, given its `luck`, as many more as that draws."""
    schema = model.schema
    rows = to_rows(asked, model)
    rows = rows if rough and not schema.lines else orient(rows)  # a rough box may be inverted, and must not be turned
    # The network is shown a page that it knows, of about the right shape. Boxes are fractions, and so fit either.
    pages = np.array([(a.width, a.height) for a in asked])
    pages = data.nearest_pages(pages, schema) / schema.longest_side
    rows[..., data.PAGE] = torch.from_numpy(pages)[:, None] if cfg.conditions else math.nan

    slot = torch.arange(schema.slots)
    listed = torch.tensor([len(a) for a in asked])  # (B,)
    counts = listed
    if luck is not None:  # the slots past the listed ones are open, not empty: all from their class on is unknown
        rows[..., data.LABEL :][slot >= listed[:, None]] = math.nan
        if cfg.count_first:  # or else diffusion decides which of them stay empty
            counts = data.draw_counts(asked, schema, luck)
    filled = (slot < counts[:, None]).to(model.device)  # (B, slots) sure to hold an element
    lengths = counts if cfg.count_first else torch.full_like(counts, schema.slots)  # tokens that the network gets

    results = rows.nan_to_num()
    for n in lengths[lengths > 0].unique().tolist():
        at_once = (4096 if model.device.type == "cpu" else 65536) // n
        for batch in (lengths == n).nonzero()[:, 0].split(at_once):
            index = order(rows[batch, :n])  # as in training, and undone below
            given = encode(rows[batch, :n].take_along_dim(index, 1), model)
            x, _ = list(denoise(model, given, cfg, rng, rough))[-1]  # the last step's tokens
            x = x.take_along_dim(index.argsort(1), 1)
            results[batch, :n] = decode(x, model, filled[batch, :n])
    return from_rows(results, model, data.keep(asked, "labels") if rough else asked)


def trajectory(model: DolfinAR, seed: int = 0) -> tuple[list[data.Layout], list[data.Layout]]:
    """One sample after each step: (the noisy layouts, the model's guesses at the finished one)."""
    rng = torch.Generator(model.device).manual_seed(seed)
    luck = torch.rand(1, generator=rng, device=model.device)
    n = model.schema.slots
    if model.cfg.count_first:
        n = int(data.draw_counts([data.Layout([])], model.schema, luck))
    free = torch.full((1, n, TOKEN), math.nan, device=model.device)
    steps = zip(*denoise(model, free, model.cfg, rng), strict=True)
    noisy, guesses = (from_rows(decode(torch.cat(tokens), model), model) for tokens in steps)
    return noisy, guesses


# ---- 10. The command line --------------------------------------------------------------------------------------------


def evaluate(model: DolfinAR, dataset: data.Dataset, out: Path) -> None:
    """End a run: sample freely and under each task, then draw and score. Every figure is from one raw draw."""
    schema, seed = model.schema, model.cfg.seed
    count = min(256 if schema.lines else 2000, 4 * affordable(model, model.cfg))
    data.say(f"Sampling {count:,} layouts")
    results = stream(model, data.check_requests(count, schema), True, seed)
    samples = data.write_samples(out, results, schema, metrics.draw_from(dataset.train, 6))
    with data.optional():
        data.draw_walk(*trajectory(model), out / "trajectory.png", schema.labels)
    columns = metrics.report(out, samples, dataset)

    if model.cfg.conditions:
        real = metrics.draw_from(dataset.test or dataset.train, count * 5 // 8)
        answers, shown = {}, {"Real": real[:6]}
        for task, requests in metrics.tasks(real).items():  # they come from real layouts, so they can be met
            answers[task] = list(stream(model, requests, task == "completion", seed, tries=1))
            shown[f"Given: {task}"] = answers[task][:6]
        with data.optional():
            data.draw(shown, out / "conditions.png", schema.labels)
        given = metrics.task_scores(answers, real, dataset.train)
        data.write_bytes(out / "metrics.json", metrics.as_json(columns | given).encode())
        data.say(metrics.table("Given part of a real layout", given))
    data.say(f"\nThe pictures and metrics.json are in {out}. docs/metrics.md explains each row and column.")


def train_command() -> None:
    args = data.flags(__doc__, Config).parse_args()
    settings = data.preset(args.preset, PAPER) | data.settings(args, Config)
    name = data.run_name(NAME, args.dataset or "synthetic")
    if args.resume:
        out = args.out or data.latest_folder(name)
        model = load(out, args.device)
        dataset, state = data.resume(out, NAME, args, asdict(model.cfg), settings)
    else:
        data.check_out(args.out, args.dataset)
        model, dataset = begin(args.dataset or "synthetic", settings, args.init, args.device)
        out, state = data.out_folder(args.out, name), {}
    data.say(f"The run is in {out}")
    fit(model, dataset, out, state, args.compile)
    if data.RANK == 0:
        evaluate(model, dataset, out)


def sample_command() -> None:
    parser = data.flags(__doc__, Config, SAMPLING)
    data.add_request_flags(parser)
    args = parser.parse_args(sys.argv[2:])
    data.check_out(args.out, args.given)
    model = load(args.checkpoint, args.device)
    how = data.settings(args, Config)  # the seed, and any SAMPLING flags
    requests, complete, roughness = data.read_requests(args)
    asked = data.check_requests(requests, model.schema, roughness > 0, model.cfg.conditions > 0)
    replace(model.cfg, **how)  # refuse senseless flags before making a folder
    out = data.out_folder(args.out, f"{NAME}-sample")
    data.say(f"Sampling from {args.checkpoint or 'the pretrained weights'}, trained on {model.schema.name}")
    results = stream(model, asked, complete, roughness=roughness, **how)
    samples = data.write_samples(out, results, model.schema if args.pictures else None)
    answers = [b for a, b in zip(asked, samples, strict=True) if data.asks(a)]  # a free sample is never drawn again
    metrics.print_shortfall(answers, model.schema.collisions)


def main() -> None:
    if sys.argv[1:2] == ["sample"]:
        sample_command()
    else:
        train_command()


def cli() -> None:
    data.run_command(main)


if __name__ == "__main__":
    cli()
