"""How good a set of layouts is. This file knows nothing of the models.

    python metrics.py runs/dolfin-publaynet/samples.jsonl --reference publaynet
    python metrics.py GENERATED --reference REAL --json

Layouts are scored as they are: no box is clipped, snapped or dropped. The functions return raw values; the tables
and metrics.json multiply some by 100, as the papers do. docs/metrics.md defines each score.

Sections: 1 one set by itself, 2 matching two sets, 3 comparing distributions, 4 layout FID, 5 scene graphs, 6 tables.
"""

import argparse
import hashlib
import json
import math
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:  # run from a folder, or installed as the package `minlayout`
    import data
else:
    from . import data

Layouts = Sequence[data.Layout]
CHUNK = 200_000  # numbers in a temporary array: small enough to stay in the cache, whatever the size of the set


class NotApplicable(data.Error):
    """A score that cannot be given for these layouts; the message says why."""


def need(count: int, *sets: Layouts) -> None:
    if min(map(len, sets)) < count:
        raise NotApplicable(f"needs at least {count} layout{'s' * (count > 1)} on each side")


def classes(layouts: Layouts, names: dict[str, int]) -> np.ndarray:
    """(E,) the number of each element's class. Names that are new to `names` are added to it."""
    return np.array([names.setdefault(data.fold(c), len(names)) for a in layouts for c in a.labels], int)


def by_count(layouts: Layouts) -> Iterator[np.ndarray]:
    """Boxes as (4, P, n) arrays, P layouts of n elements at a time. Nothing is padded, so no padding is scored."""
    xywh, counts = data.flatten(layouts)[0].T, np.array([len(a) for a in layouts])
    for n in np.unique(counts[counts > 1]):
        starts = (counts.cumsum() - counts)[counts == n]
        for some in np.array_split(starts, min(len(starts), len(starts) * n * n // CHUNK + 1)):
            yield xywh[:, some[:, None] + np.arange(n)]


def intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The area that boxes share. `a` and `b` are (4, ...) x, y, w, h and broadcast; an inverted box shares none."""
    w, h = (np.minimum(a[k] + a[k + 2], b[k] + b[k + 2]) - np.maximum(a[k], b[k]) for k in (0, 1))
    return w.clip(0) * h.clip(0)


def area(a: np.ndarray) -> np.ndarray:
    return a[2].clip(0) * a[3].clip(0)


def iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    both = intersection(a, b)
    return both / (area(a) + area(b) - both + 1e-300)  # two empty boxes: 0, not 0 / 0


# ---- 1. One set by itself --------------------------------------------------------------------------------------------


def alignment(layouts: Layouts) -> float:
    """Mean of -ln(1 - d), where d is the least that a box must move to line up with another (LayoutGAN++)."""
    need(1, layouts)
    total = 0.0
    for x, y, w, h in by_count(layouts):
        guides = np.stack([x, x + w / 2, x + w, y, y + h / 2, y + h])  # (6, P, n)
        gap = abs(guides[..., None] - guides[..., None, :]).min(0)  # (P, n, n)
        d = (gap + np.eye(x.shape[1])).min(2)  # a box is not its own neighbour, and a gap of 1 counts as none
        total -= np.log1p(-np.where(d < 1, d, 0)).mean(1).sum()
    return float(total / len(layouts))


def overlap(layouts: Layouts) -> float:
    """Mean over boxes of the share of the box that each other box covers, added up (LayoutGAN++)."""
    need(1, layouts)
    total = 0.0
    for a in by_count(layouts):
        covered = (intersection(a[..., None], a[..., None, :]) * (1 - np.eye(a.shape[2]))).sum(2)  # (P, n)
        total += (covered / (area(a) + 1e-300)).mean(1).sum()
    return float(total / len(layouts))


# ---- 2. Matching two sets --------------------------------------------------------------------------------------------


def cheapest(cost: np.ndarray) -> np.ndarray:
    """For each of P cost matrices (P, n, m), the least total of a one-to-one matching of its shorter side."""
    from scipy.optimize import linear_sum_assignment

    cost = cost if cost.shape[1] <= cost.shape[2] else cost.transpose(0, 2, 1)
    if cost.shape[1] == 1:
        return cost.min((1, 2))
    if cost.shape[1:] == (2, 2):
        return np.minimum(cost[:, 0, 0] + cost[:, 1, 1], cost[:, 0, 1] + cost[:, 1, 0])
    columns = np.array([linear_sum_assignment(matrix)[1] for matrix in cost], int)
    return np.take_along_axis(cost, columns[..., None], 2).sum((1, 2))


def by_labels(layouts: Layouts) -> dict[tuple[str, ...], list[data.Layout]]:
    groups = defaultdict(list)
    for a in layouts:
        groups[tuple(sorted(map(data.fold, a.labels)))].append(a)
    return groups


def max_iou(generated: Layouts, real: Layouts) -> tuple[float, int]:
    """Pair up layouts that have the same labels, then their boxes, for the most IoU: (the mean, how many pairs)."""
    ours, theirs = by_labels(generated), by_labels(real)
    total, pairs = 0.0, 0
    for labels in sorted(ours.keys() & theirs.keys() - {()}):
        sides = ours[labels], theirs[labels]
        if len(sides[0]) * len(sides[1]) * max(10, len(labels)) ** 2 > 5e9:
            raise NotApplicable("so many layouts share one list of labels that over 5 billion boxes would be compared")
        boxes = [(data.flatten(s)[0].T, np.array([data.fold(c) for a in s for c in a.labels], object)) for s in sides]
        cost = np.zeros((len(sides[0]), len(sides[1])))
        for label, n in Counter(labels).items():  # boxes match only within a label, so each label is solved alone
            a, b = (xywh[:, names == label].reshape(4, -1, n) for xywh, names in boxes)
            rows = CHUNK // (b[0].size * n) + 1
            for i in range(0, len(cost), rows):
                scores = iou(a[:, i : i + rows, :, None], b.reshape(4, 1, 1, -1)).reshape(-1, n, len(b[0]), n)
                cost[i : i + rows] += cheapest(-scores.transpose(0, 2, 1, 3).reshape(-1, n, n)).reshape(-1, len(b[0]))
        total -= cheapest(cost[None])[0] / len(labels)
        pairs += min(cost.shape)
    return float(total / max(pairs, 1)), pairs


def docsim(generated: Layouts, real: Layouts) -> float:
    """How alike generated[k] and real[k] are, on average. Large boxes count for more; the ceiling is below 1."""
    need(1, generated, real)
    names: dict[str, int] = {}
    sides = [np.vstack([data.flatten(s)[0].T, classes(s, names)]) for s in (generated, real)]  # (5, E) each
    starts = [np.cumsum([0, *map(len, s)]) for s in (generated, real)]
    shapes, total = defaultdict(list), 0.0
    for k, (n, m) in enumerate(zip(map(len, generated), map(len, real), strict=False)):
        if n and m and abs(n - m) < 3:  # any other pair scores 0
            shapes[n, m].append(k)
    for (n, m), ks in shapes.items():
        for some in np.array_split(ks, min(len(ks), len(ks) * n * m // CHUNK + 1)):
            a = sides[0][:, starts[0][some, None] + np.arange(n), None]  # (5, P, n, 1)
            b = sides[1][:, starts[1][some, None, None] + np.arange(m)]  # (5, P, 1, m)
            dx, dy, dw, dh = a[:4] - b[:4]
            apart = np.hypot(dx + dw / 2, dy + dh / 2) + 2 * (abs(dw) + abs(dh))  # of the centres, and of the sizes
            weight = (a[4] == b[4]) * np.sqrt(np.minimum(area(a), area(b))) * np.exp2(-apart)
            total -= cheapest(-weight).sum() / min(n, m)
    return float(total / min(len(generated), len(real)))


def draw_from(layouts: Layouts, count: int) -> list[data.Layout]:
    """At most `count` layouts, at random but the same every time."""
    return random.Random(0).sample(list(layouts), min(count, len(layouts)))


def difference(generated: Layouts, real: Layouts) -> float:
    """Dolfin's score for segments (Appendix C.2): match segments within two images, then images within two sets."""
    from scipy.spatial.distance import cdist

    def between(a: np.ndarray, b: np.ndarray) -> float:
        a, b = sorted((a, b), key=len)
        alone = abs(b[:, :2] - b[:, 2:]).sum(1)  # what each segment of the longer list costs if it is left unmatched
        cost = np.minimum(cdist(a, b, "cityblock"), cdist(a, b[:, [2, 3, 0, 1]], "cityblock"))  # either end first
        return alone.sum() + (cheapest((cost - alone)[None])[0] if len(a) else 0)

    need(1, generated, real)
    count = min(len(generated), len(real), 500)  # the work grows as its square
    ours, theirs = ([a.shapes / ((a.width, a.height) * 2) for a in draw_from(s, count)] for s in (generated, real))
    return float(cheapest(np.array([[[between(a, b) for b in theirs] for a in ours]]))[0] / count)


def shuffle_segments(layouts: Layouts) -> list[data.Layout]:
    """Real segments dealt out to the wrong images: what Difference gives to drawings with no structure at all."""
    xywh, _ = data.flatten(layouts)
    ends = np.random.default_rng(0).permutation(np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]))
    hands = np.split(ends, np.cumsum([len(a) for a in layouts])[:-1])
    return [replace(a, lines=hand * ((a.width, a.height) * 2)) for a, hand in zip(layouts, hands, strict=True)]


# ---- 3. Comparing distributions --------------------------------------------------------------------------------------


def frechet(a: np.ndarray, b: np.ndarray) -> float:
    """The distance between Gaussians fitted to the rows of a and of b.

        |mu_a - mu_b|^2 + tr(S_a) + tr(S_b) - 2 tr((S_a S_b)^(1/2))

    With S = R^T R, the last trace is the sum of the singular values of R_a R_b^T. Unlike a matrix square root, that
    is exact when a covariance is singular, as it is whenever there are fewer rows than columns.
    """
    ra, rb = (np.asarray(np.linalg.qr((x - x.mean(0, float)) / math.sqrt(len(x) - 1), "r")) for x in (a, b))
    spread = (ra**2).sum() + (rb**2).sum() - 2 * np.linalg.svd(ra @ rb.T, compute_uv=False).sum()
    return max(0.0, float(((a.mean(0, float) - b.mean(0, float)) ** 2).sum() + spread))


def distances(a: np.ndarray, b: np.ndarray) -> Iterator[Tensor]:
    """The matrix of distances from the rows of a to the rows of b, a few rows at a time."""
    others = torch.from_numpy(b).double()
    for rows in torch.from_numpy(a).split(max(32, 10 * CHUNK // len(b))):
        yield torch.cdist(rows.double(), others)


def precision_recall(fake: np.ndarray, real: np.ndarray, k: int = 5) -> tuple[float, float]:
    """The share of fakes that lie among the reals, and of reals that lie among the fakes.

    "Among" is within some point's distance to its k-th nearest neighbour in its own set.
    """

    def inside(points: np.ndarray, cloud: np.ndarray) -> float:
        radius = torch.cat([d.topk(k + 1, largest=False).values[:, k] for d in distances(cloud, cloud)])
        return torch.cat([(d < radius - 1e-6).any(1) for d in distances(points, cloud)]).double().mean().item()

    return inside(fake, real), inside(real, fake)


def grid_features(layouts: Layouts, real: Layouts) -> np.ndarray:
    """A layout as a coarse picture: for each class, how much of each cell of a 6 x 4 grid it covers; then counts.

    The 7 commonest classes of `real` stand alone and any others are pooled. A segment counts as its bounding box,
    thickened by a tenth of the page, and its class is its direction: one of four.
    """
    xywh, owner = data.flatten(layouts)
    if real[0].lines is None:
        common = Counter(data.fold(c) for a in real for c in a.labels)
        names = {name: i for i, name in enumerate(sorted(common, key=lambda c: (-common[c], c))[:7])}
        kind, kinds = classes(layouts, dict(names)).clip(max=len(names)), len(names) + 1
    else:
        kind, kinds = np.round(np.arctan2(xywh[:, 3], xywh[:, 2]) / (np.pi / 4)).astype(int) % 4, 4
        xywh = np.hstack([xywh[:, :2] + xywh[:, 2:].clip(max=0) - 0.05, abs(xywh[:, 2:]) + 0.1])

    def shares(start: np.ndarray, size: np.ndarray, cells: int) -> list[np.ndarray]:
        return [
            (np.minimum((start + size) * cells, i + 1) - np.maximum(start * cells, i)).clip(0) for i in range(cells)
        ]

    across, down = shares(xywh[:, 0], xywh[:, 2], 4), shares(xywh[:, 1], xywh[:, 3], 6)
    features, bins = np.empty((25, len(layouts) * kinds), np.float32), owner * kinds + kind
    for i in range(25):
        features[i] = np.bincount(bins, down[i // 4] * across[i % 4] if i < 24 else None, features.shape[1])
    features[24] /= 4
    return features.T.reshape(len(layouts), -1)


def coverage(generated: Layouts, real: Layouts) -> float:
    """A Frechet distance that needs no network. It catches tidy pages that all look alike, which alignment rewards."""
    need(10, generated, real)
    return frechet(grid_features(generated, real), grid_features(real, real))


def nearest_training(layouts: Layouts, train: Layouts) -> float:
    """The copy check: the median distance, in grid features, from a layout to the nearest training layout."""
    if not train:
        raise NotApplicable("needs the training layouts, apart from the reference (for metrics.py: --train)")
    need(1, layouts)
    if train[0].lines is not None:  # drawings are mirrored in training, and a mirrored copy is a copy
        train = [*train, *(replace(a, lines=a.lines * (-1, 1, -1, 1) + (a.width, 0) * 2) for a in train)]
    ours, theirs = grid_features(draw_from(layouts, 2000), train), grid_features(train, train)
    return torch.stack([d.amin(0) for d in distances(theirs, ours)]).amin(0).median().item()


# ---- 4. Layout FID ---------------------------------------------------------------------------------------------------


class FIDNet(nn.Module):
    """The network whose features "layout FID" compares (Kikuchi et al. 2021, in LayoutDM's version, FIDNetV3).

    It learns to tell real layouts from jittered ones, and to rebuild a layout from one summary vector: the feature.
    The attribute names are those of the field's checkpoints, which load at width 256 with 4 layers.
    """

    def __init__(self, labels: int, slots: int, width: int = 64, layers: int = 2) -> None:
        super().__init__()

        def encoder() -> nn.Module:
            layer = nn.TransformerEncoderLayer(width, 4, 128, dropout=0.0, batch_first=True)
            return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)

        self.emb_label, self.fc_bbox = nn.Embedding(labels, width), nn.Linear(4, width)
        self.enc_fc_in, self.dec_fc_in = nn.Linear(2 * width, width), nn.Linear(2 * width, width)
        self.enc_transformer: Any = nn.ModuleDict({"core": encoder()})
        self.enc_transformer.token = nn.Parameter(torch.randn(1, 1, width))
        self.enc_transformer.register_buffer("token_mask", torch.zeros(1, 1, dtype=torch.bool))
        self.pos_token, self.dec_transformer = nn.Parameter(torch.rand(slots, 1, width)), encoder()
        self.fc_out_disc, self.fc_out_cls, self.fc_out_bbox = (nn.Linear(width, n) for n in (1, labels, 4))

    def forward(self, boxes: Tensor, labels: Tensor, padding: Tensor) -> Tensor:
        """(B, N, 4) centre x, centre y, w, h; (B, N) classes; (B, N) True on padding -> (B, width) features."""
        h = self.enc_fc_in(torch.cat([self.fc_bbox(boxes), self.emb_label(labels)], -1)).relu()
        h = torch.cat([self.enc_transformer.token.expand(len(h), 1, -1), h], 1)
        return self.enc_transformer.core(h, src_key_padding_mask=F.pad(padding, (1, 0)))[:, 0]

    def loss(self, boxes: Tensor, labels: Tensor, padding: Tensor) -> Tensor:
        jittered = (torch.arange(len(boxes)) % 2).float()
        boxes = boxes + 0.05 * jittered[:, None, None] * torch.randn_like(boxes)
        index = (boxes[..., 1] - boxes[..., 3] / 2).masked_fill(padding, math.inf).argsort(1)  # rebuild top to bottom
        boxes, labels = boxes.take_along_dim(index[..., None], 1), labels.gather(1, index)
        feature = self(boxes, labels, padding)
        h = torch.cat(torch.broadcast_tensors(feature[:, None], self.pos_token[: boxes.shape[1], 0]), -1)
        h = self.dec_transformer(self.dec_fc_in(h).relu(), src_key_padding_mask=padding)[~padding]
        return (
            F.binary_cross_entropy_with_logits(self.fc_out_disc(feature)[:, 0], jittered)
            + F.cross_entropy(self.fc_out_cls(h), labels[~padding])
            + 10 * (self.fc_out_bbox(h).sigmoid() - boxes[~padding]).square().sum(1).mean()
        )


def fid_batches(layouts: Layouts, names: Sequence[str]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """FIDNet's inputs, about 1,000 boxes at a time, shortest layouts first. Any other label is class len(names)."""
    table = {data.fold(name): i for i, name in enumerate(names)}
    ordered, start = sorted(layouts, key=len), 0
    while ahead := ordered[start : start + 64]:
        batch = ahead[: max(2, 1024 // max(1, len(ahead[-1])))]
        start += len(batch)
        padding = torch.arange(max(1, len(batch[-1]))) >= torch.tensor([len(a) for a in batch])[:, None]
        boxes, labels = torch.zeros(*padding.shape, 4), torch.zeros(padding.shape, dtype=torch.long)
        boxes[~padding] = torch.from_numpy(data.flatten(batch)[0]).float()
        boxes[..., :2] += boxes[..., 2:] / 2
        labels[~padding] = torch.from_numpy(classes(batch, dict(table)).clip(max=len(names)))
        yield boxes, labels, padding


def fid_features(real: Layouts, weights: Path | None = None, steps: int = 3200) -> Callable[[Layouts], np.ndarray]:
    """The function from layouts to features: by the field's `weights`, or by a narrow FIDNet trained on `real`."""
    names = sorted({data.fold(c) for a in real for c in a.labels})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if weights:
            saved = data.load_tensors(weights)
            with data.at(f"{weights} (read as FIDNetV3 weights)"):
                state = saved.get("state_dict", saved)
                names = {5: data.PUBLAYNET, 25: data.RICO}.get(len(state["emb_label.weight"]), [])
                net = FIDNet(len(names), len(state["pos_token"]), width=256, layers=4)
                if {k: v.shape for k, v in state.items()} != {k: v.shape for k, v in net.state_dict().items()}:
                    raise data.Error("these are not the weights for PubLayNet's 5 classes or RICO's 25")
        else:
            pool = draw_from([a for a in real if len(a)], 50_000)
            need(50, pool)
            net = FIDNet(len(names) + 1, max(map(len, pool)))
            key = hashlib.sha256(f"{data.fingerprint(real)} {steps} {net}".encode()).hexdigest()[:16]
            path = data.home() / "fid" / f"{key}.pt"
            if path.exists():
                state = data.load_tensors(path)
            else:
                print(f"Training the FID network on the reference, once (about a minute): {path}", file=sys.stderr)
                train_fid(net, list(fid_batches(pool, names)), min(steps, 1000 + 2 * len(pool)))
                state = net.state_dict()
                with suppress(data.Error, OSError):  # a data folder that is read-only costs time, not the scores
                    data.save_tensors(path, state)
    net.load_state_dict(state)
    net.eval()

    @torch.no_grad()
    def features(layouts: Layouts) -> np.ndarray:
        if weights and {data.fold(c) for a in layouts for c in a.labels} - set(map(data.fold, names)):
            raise NotApplicable("these weights do not know all the labels")
        return torch.cat([net(*batch) for batch in fid_batches(layouts, names)]).numpy()

    return features


def train_fid(net: FIDNet, batches: list[tuple[Tensor, Tensor, Tensor]], steps: int) -> None:
    with torch.no_grad():  # start the boxes louder than the labels, or a short training learns the labels alone
        net.fc_bbox.bias.copy_(-(net.fc_bbox.weight.normal_(0, 5) * torch.rand(net.fc_bbox.weight.shape)).sum(1))
    optimiser = torch.optim.Adam(net.parameters(), fused=True)
    for step, pick in enumerate(torch.randint(len(batches), (steps,)).tolist()):
        optimiser.param_groups[0]["lr"] = 2e-3 * min((step + 1) / 50, 1 - step / steps)
        optimiser.zero_grad()
        shuffle = torch.randperm(len(batches[pick][0]))  # so that another half is jittered each time
        net.loss(*(part[shuffle] for part in batches[pick])).backward()
        optimiser.step()


# ---- 5. Scene graphs -------------------------------------------------------------------------------------------------


def relation(s: Tensor, o: Tensor) -> Tensor:
    """Which of data.RELATIONS holds from subject to object; both are (..., 4) x, y, w, h in fractions of the page.

    Containment comes first. Otherwise the line between the centres decides, with the diagonals as the borders.
    """
    near, far = s[..., :2] - o[..., :2], s[..., :2] + s[..., 2:] - o[..., :2] - o[..., 2:]
    dx, dy = (near + far).unbind(-1)  # the offsets of the two corners add up to twice that of the centre
    left, right, above, below, inside, surrounding = range(6)
    kind = torch.where(dy < 0, above, below)
    kind = torch.where((dx >= -dy) & ((dx > dy) | ((dx == 0) & (dy == 0))), right, kind)
    kind = torch.where((dx < 0) & (dy.abs() <= -dx), left, kind)
    tie = 1e-6  # containment is strict, and edges that are equal must not come apart by rounding
    kind = torch.where(((near > tie) & (far < -tie)).all(-1), inside, kind)
    return torch.where(((near < -tie) & (far > tie)).all(-1), surrounding, kind)


def check_relations(layouts: Layouts) -> list[tuple[data.Layout, tuple[int, str, int], bool]]:
    """Each geometric relation that the layouts state, and whether their boxes satisfy it."""
    starts = np.cumsum([0, *map(len, layouts)])
    stated = [(a, t, k) for a, k in zip(layouts, starts, strict=False) for t in a.relations]
    stated = [(a, t, k) for a, t, k in stated if data.fold(t[1]) in data.RELATIONS]
    pairs = torch.from_numpy(data.flatten(layouts)[0])[np.array([(k + t[0], k + t[2]) for _, t, k in stated], int)]
    found = relation(*pairs.reshape(-1, 2, 4).unbind(1)).tolist()
    return [(a, t, data.RELATIONS[r] == data.fold(t[1])) for (a, t, _), r in zip(stated, found, strict=True)]


def print_broken(layouts: Layouts) -> None:
    broken = [(a, triple) for a, triple, holds in check_relations(layouts) if not holds]
    for a, triple in broken[:10]:
        print(f"layout {a.id} does not satisfy: {data.describe(a, [triple])}")
    if len(broken) > 10:
        print(f"...and {len(broken) - 10:,} more relations are not satisfied")


def relation_accuracy(layouts: Layouts, kinds: Sequence[str] = data.RELATIONS) -> float:
    """The share of stated relations, of these kinds, that the boxes satisfy."""
    holds = [ok for _, (_, predicate, _), ok in check_relations(layouts) if data.fold(predicate) in kinds]
    if not holds:
        raise NotApplicable("the layouts state no geometric relations")
    return sum(holds) / len(holds)


def mean_iou(generated: Layouts, real: Layouts) -> float:
    """LT-Net's mIoU: each box against the same object's real box, with no matching. An object counts once."""
    names: dict[str, int] = {}
    same = [*map(len, generated)] == [*map(len, real)] and (classes(generated, names) == classes(real, names)).all()
    if not same or not names:
        raise NotApplicable("needs the same objects, in the same order, in both sets")
    return float(iou(data.flatten(generated)[0].T, data.flatten(real)[0].T).mean())


def class_means(graphs: Layouts, train: Layouts) -> list[data.Layout]:
    """The yardstick for mIoU: ignore the relations, and give each object the mean box of its class."""
    names: dict[str, int] = {}
    xywh, kind = data.flatten(train)[0], classes(train, names)
    means = {name: xywh[kind == k].mean(0) for name, k in names.items()}
    boxes = ([means.get(data.fold(c), (0.25, 0.25, 0.5, 0.5)) for c in a.labels] for a in graphs)
    return [replace(a, boxes=np.multiply(b, (a.width, a.height) * 2)) for a, b in zip(graphs, boxes, strict=True)]


def masked_words(words: Tensor, hidden: Tensor, guesses: Tensor, train: Tensor) -> dict[str, dict[str, Any]]:
    """How often one hidden word of each graph was guessed, beside always answering the commonest word in `train`.

    `words` and `train` are (B, L, 4) word, object, sentence, part of it; `guesses` are (B, 3) word, object, part.
    An object that another sentence names is far easier, so it counts apart.
    """
    word, obj, _, part = words[hidden].T
    told = words[hidden.any(1)]
    named = ((told[..., 1] == obj[:, None]) & (told[..., 3] > 0)).sum(1) > 1
    kinds = {"word_named": (obj > 0) & named, "word_unnamed": (obj > 0) & ~named, "word_relation": obj == 0}
    seen, _, _, role = train.unbind(-1)
    commonest = torch.where(obj > 0, seen[role % 2 == 1].bincount().argmax(), seen[role == 2].bincount().argmax())

    def percent(right: Tensor) -> float | str:
        return 100 * right.float().mean().item() if len(right) else "no such word was masked"

    ours, yardstick = ({k: percent((x == word)[m]) for k, m in kinds.items()} for x in (guesses[:, 0], commonest))
    ours |= {"object_id": percent(guesses[:, 1] == obj), "part_of_pair": percent(guesses[:, 2] == part)}
    return {"predictor": ours, "commonest word": yardstick}


# ---- 6. Tables -------------------------------------------------------------------------------------------------------

SCORES = {  # key in metrics.json: name and scale, which way is better, digits
    "count": ("Layouts scored", "", 0),
    "reference_count": ("Layouts compared with", "", 0),
    "elements": ("Elements a layout", "as real", 2),
    "faulty": ("Empty, inverted or off-page, count", "lower", 0),
    "alignment": ("Alignment x100", "lower", 3),
    "overlap": ("Overlap x100", "as real", 2),
    "coverage": ("Coverage distance x100", "lower", 1),
    "max_iou": ("MaxIoU, 0 to 1", "higher", 3),
    "max_iou_pairs": ("  pairs matched", "", 0),
    "docsim": ("DocSim, 0 to 1", "higher", 3),
    "difference": ("Difference, raw", "lower", 2),
    "nearest": ("Distance to nearest training layout", "as real", 3),
    "fid": ("Layout FID, raw", "lower", 2),
    "precision": ("  precision, 0 to 1", "higher", 3),
    "recall": ("  recall, 0 to 1", "higher", 3),
    "miou": ("mIoU, 0 to 1", "higher", 3),
    "relation_accuracy": ("Relations satisfied, %", "higher", 1),
    "relation_accuracy_4": ("  left, right, above, below only", "higher", 1),
    "self_iou": ("IoU of two samples, 0 to 1", "lower", 3),
    "word_named": ("Masked object, named elsewhere, %", "higher", 1),
    "word_unnamed": ("Masked object, not named elsewhere, %", "higher", 1),
    "word_relation": ("Masked relation, %", "higher", 1),
    "object_id": ("Masked object ID, %", "higher", 1),
    "part_of_pair": ("Masked part of pair, %", "higher", 1),
}
Scores = dict[str, Any]  # a number, or the reason why there is none


def attempt(jobs: dict[str, Callable[[], Any]]) -> Scores:
    """Run each job, which gives the scores that its key names. One that does not apply leaves its reason instead."""
    scores: Scores = {}
    for keys, job in jobs.items():
        try:
            scores |= zip(keys.split(), job(), strict=True) if " " in keys else {keys: job()}
        except NotApplicable as reason:
            scores |= dict.fromkeys(keys.split(), str(reason))
    return scores


def score(layouts: Layouts, real: Layouts, features: Callable[[Layouts], np.ndarray] | None = None) -> Scores:
    """Every score that suits these layouts against these real ones, on the scale of the tables."""
    lines = real[0].lines is not None

    def matched() -> tuple[Any, int]:
        value, pairs = max_iou(layouts, real)
        return value if pairs else "no two layouts have the same labels", pairs

    def learned(features: Callable[[Layouts], np.ndarray]) -> tuple[float, ...]:
        need(10, layouts, real)
        fake, true = features(layouts), features(real)
        few = [x[np.random.default_rng(0).permutation(len(x))[:10_000]] for x in (fake, true)]  # all pairs: cap it
        return frechet(fake, true), *precision_recall(few[0], few[1])

    def faulty() -> int:  # a model's own samples come with the count of those that decoding had to put right
        found = data.faults(data.flatten(layouts)[0], lines).values()
        return int(sum(fault.sum() for fault in found)) + sum(a.mended for a in layouts)

    jobs: dict[str, Callable[[], Any]] = {
        "count reference_count": lambda: (len(layouts), len(real)),
        "elements": lambda: sum(map(len, layouts)) / max(1, len(layouts)),
        "faulty": faulty,
        "coverage": lambda: 100 * coverage(layouts, real),
    }
    if lines:
        box_scores = dict.fromkeys(["alignment", "overlap", "max_iou", "docsim", "fid"], "defined for boxes only")
        return box_scores | attempt(jobs | {"difference": lambda: difference(layouts, real)})
    jobs |= {"alignment": lambda: 100 * alignment(layouts), "overlap": lambda: 100 * overlap(layouts)}
    jobs |= {"max_iou max_iou_pairs": matched, "docsim": lambda: docsim(layouts, real)}
    if features:
        jobs["fid precision recall"] = lambda: learned(features)
    return attempt(jobs) | (graph_scores(layouts, real) if any(a.relations for a in layouts) else {})


def graph_scores(layouts: Layouts, real: Layouts, again: Layouts = ()) -> Scores:
    """Scores of layouts that were made for the scene graphs of `real`. `again` is a second sample of each."""
    jobs: dict[str, Callable[[], Any]] = {
        "count": lambda: len(layouts),
        "miou": lambda: mean_iou(layouts, real),
        "relation_accuracy": lambda: 100 * relation_accuracy(layouts),
        "relation_accuracy_4": lambda: 100 * relation_accuracy(layouts, data.RELATIONS[:4]),
    }
    return attempt(jobs | ({"self_iou": lambda: mean_iou(layouts, again)} if again else {}))


def compare(generated: Layouts, real: Layouts, train: Layouts = (), features: Any = None) -> dict[str, Scores]:
    """The columns of a table: the generated layouts, and what real ones score in their place at the same counts.

    Most scores move with the counts. If there are not enough training layouts to stand in, part of the reference
    does, against the rest; a further column then scores the generated layouts at those smaller counts.
    """
    if (generated[0].lines is None) != (real[0].lines is None):
        raise data.Error("one set holds boxes and the other line segments")
    columns = {"generated": score(generated, real, features)}
    stand_ins, rest = draw_from(train, len(generated)), real
    if not train and len(real) > 1:
        mixed, count = draw_from(real, len(real)), min(len(generated), len(real) // 2)
        stand_ins, rest = mixed[:count], mixed[count:]
    if stand_ins and (len(stand_ins), len(rest)) != (len(generated), len(real)):
        columns["same counts"] = score(draw_from(generated, len(stand_ins)), rest, features)
    columns["real"] = score(stand_ins, rest, features) if stand_ins else {}
    if real[0].lines is not None and stand_ins:
        columns["shuffled"] = score(shuffle_segments(stand_ins), rest)
    for name, layouts in ("generated", generated), ("real", real):  # the real column: held-out layouts
        columns[name] |= attempt({"nearest": lambda: nearest_training(layouts, train)})  # noqa: B023
    return columns


def table(title: str, columns: dict[str, Scores]) -> str:
    rows, reasons = [[title, "better is", *columns]], dict[str, int]()
    for key, (name, better, digits) in SCORES.items():
        values = [scores.get(key) for scores in columns.values()]
        if any(v is not None for v in values):
            rows.append([name, better])
            for v in values:
                note = f"n/a ({reasons.setdefault(v, len(reasons) + 1)})" if isinstance(v, str) else ""
                rows[-1].append(note or ("-" if v is None else f"{v:,.{digits}f}"))
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    text = ["".join(f"{c:{'<>'[i > 1]}{w}}" for i, (c, w) in enumerate(zip(r, widths, strict=True))) for r in rows]
    return "\n".join(["", text[0], "-" * len(text[0]), *text[1:], *(f"({i}) {why}" for why, i in reasons.items())])


def flat(columns: dict[str, Scores]) -> Scores:
    """One flat object: "alignment" for the generated column, "real_alignment" for the column "real", and so on."""
    out: Scores = {}
    for column, scores in columns.items():
        for key, value in scores.items():
            key = f"{column}_{key}".removeprefix("generated_").replace(" ", "_")
            out |= {key: None, f"{key}_reason": value} if isinstance(value, str) else {key: value}
    return out


def publish(tables: dict[str, dict[str, Scores]], out: Path) -> None:
    """Print a run's tables, and write them to metrics.json."""
    print("\n".join(table(title, columns) for title, columns in tables.items()))
    scores = flat({name: column for columns in tables.values() for name, column in columns.items()})
    data.write_bytes(out / "metrics.json", json.dumps(scores, indent=1).encode())
    print(f"\nThe pictures and metrics.json are in {out}. docs/metrics.md explains each row and column.")


def evaluate(
    generate: Callable[..., list[data.Layout]], dataset: data.Dataset, out: Path, conditions: bool, work: int = 1
) -> None:
    """End a training run: draw and score samples of `generate(requests, complete=...)`, freely and under each task.

    `work` is the multiplications that one sample takes; when it is large, fewer samples keep the wait to a minute.
    """
    schema, real = dataset.schema, draw_from(dataset.test or dataset.train, 12_000)
    count = min(256 if schema.lines else 2000, max(100, 4 * 10**12 // work))
    print(f"Sampling {count:,} layouts" + ", then each task" * conditions)
    samples = generate(count)
    data.write_samples(out, samples, schema, real=draw_from(dataset.train, 12))
    title = "Against held-out layouts" if dataset.test else "Against training layouts: too few to hold any out"
    tables = {title: compare(samples, real, dataset.train if dataset.test else ())}
    if conditions:
        rng, real = random.Random(0), real[: count * 5 // 8]
        shuffled = [a.select(rng.sample(range(len(a)), len(a))) for a in real]  # the file's order must not be a hint
        tasks = {what: generate(data.keep(shuffled, what)) for what in ("labels", "sizes")}
        tasks["completion"] = generate([a.select(range(math.ceil(len(a) / 4))) for a in shuffled], complete=True)
        twins = by_labels(dataset.train)  # the yardstick: another real page that has the same labels
        others = [rng.choice(twins[k]) for k, group in by_labels(real).items() if k in twins for _ in group]
        columns = {name: score(layouts, real) for name, layouts in tasks.items()}
        tables["Given part of each of those"] = columns | {"real twins": score(others, real) | {"docsim": None}}
        rows = [a for i in range(3) for a in (real[i : i + 1] + [task[i] for task in tasks.values() if i < len(real)])]
        captions = ["real", "given its labels", "given its labels and sizes", "given the hatched elements"] * 3
        data.draw(rows, out / "conditions.png", schema.labels, captions=captions)
    publish(tables, out)


def evaluate_graphs(generate: Any, real: Layouts, dataset: data.Dataset, out: Path, seed: int) -> dict[str, Any]:
    """End a run on scene graphs: draw and score `generate(graphs, seed, ...)`. Returns the table, for `publish`."""
    ways: dict[str, Any] = {"generated": {}, "unchecked": {"tries": 1}, "coarse": {"tries": 1, "coarse": True}}
    made = {name: generate(real, seed, **how) for name, how in ways.items()}
    columns = {name: graph_scores(made[name], real, generate(real, seed + 1, **how)) for name, how in ways.items()}
    made["most likely"] = generate(real, seed, temperature=0)
    yardsticks = {"most likely": made["most likely"], "class means": class_means(real, dataset.train), "real": real}
    columns |= {name: graph_scores(layouts, real) for name, layouts in yardsticks.items()}
    data.write(out / "samples.jsonl", made["generated"])
    style: Any = {"labels": dataset.schema.labels, "beside": [data.describe(a) for a in real[:5]], "named": True}
    grids = {f"Generated, from {dataset.schema.name}": generate([a for a in real[:5] for _ in range(3)], seed)}
    data.draw(grids | {"Data": real[:5]}, out / "samples.png", columns=(3, 1), **style)
    grids = {"Coarse": made["coarse"][:5], "Refined": made["unchecked"][:5], "Most likely": made["most likely"][:5]}
    data.draw(grids, out / "refined.png", columns=1, **style)
    return {"Held-out graphs" if dataset.test else "Training graphs: too few to hold any out": columns}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("generated", help="a layout file")
    parser.add_argument("--reference", required=True, help="a file, taken whole; or a name or folder: its test split")
    parser.add_argument("--train", help="a file of training layouts, for the copy check (a name brings its own)")
    parser.add_argument("--fid-weights", type=Path, help="the field's FIDNetV3 checkpoint, for the published scale")
    parser.add_argument("--no-fid", action="store_true", help="the instant scores only")
    parser.add_argument("--json", action="store_true", help="print one flat JSON object instead of the table")
    args = parser.parse_args()
    generated, train = data.read(args.generated), data.read(args.train) if args.train else []
    if Path(args.reference).is_file():
        name, real = Path(args.reference).name, data.read(args.reference)
    else:
        dataset = data.load(args.reference)
        print(dataset.report, file=sys.stderr)
        name, real, train = dataset.schema.name, dataset.test or dataset.train, train or dataset.train
    for source, layouts in (args.generated, generated), (args.reference, real):
        try:
            data.check_units(layouts, source)
        except data.Error as doubt:
            print(f"warning: {doubt}. It is scored as it stands.", file=sys.stderr)
    network = cache(lambda: fid_features(real, args.fid_weights))  # trained only if some score can use it
    columns = compare(generated, real, train, None if args.no_fid else lambda layouts: network()(layouts))
    print(json.dumps(flat(columns)) if args.json else table(f"Against {name}", columns))


if __name__ == "__main__":
    data.run_command(main)
