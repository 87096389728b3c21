"""LT-Net: from a scene graph to boxes that obey it (Yang et al. 2021, "LayoutTransformer").

A scene graph is a list of little sentences: "person left of dog". Many layouts fit it, so a network that outputs
one box for each object can only give their blurry average. LT-Net outputs a probability distribution for each box, a
mixture of Gaussians, and draws from it. A *predictor* reads the sentences as BERT would; a *generator* draws the boxes
one after another, each knowing the earlier ones; and a *refiner* looks at them all and nudges each.

    python ltnet.py                           train on synthetic scenes, then sample, draw and score
    python ltnet.py --dataset coco            the same on real boxes (or scene graphs, or a file of your own)
    python ltnet.py sample --graph "person left of dog; umbrella above person"
    python ltnet.py sample --graph "person above [MASK]"

Sections: 1 settings, 2 graphs, 3 mixtures, 4 network, 5 losses, 6 sampling, 7 training, 8 results, 9 command line.
Shapes: B graphs, each of N objects and T sentences, so L = N + 3T words; D the width; K components in a mixture.
"Departure" marks what the paper does not do. The core is `Mixture`, `box_loss` and `draw_boxes`.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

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

    width: int = data.setting(128, "numbers that stand for a word inside the network", 8, 4096)
    heads: int = data.setting(4, "attention heads", 1, 64)
    layers: int = data.setting(3, "layers of the predictor", 1, 64)
    refiner_layers: int = data.setting(1, "layers of the refiner; 0 leaves it out (Table 2)", 0, 64)
    components: int = data.setting(5, "K, the Gaussians in a mixture", 1, 64)
    object_ids: bool = data.setting(True, "embed which object a word names (Table 4)")
    part_ids: bool = data.setting(True, "embed whether a word is subject, relation or object (Table 4)")
    links: bool = data.setting(True, "wire the graph into the network, instead of leaving it to the IDs")
    confidence: bool = data.setting(True, "the refiner attends less to unlikely boxes (Table 2)")
    relation_weight: float = data.setting(1.0, "weight of the relation consistency loss (Table 2)", 0, 1000)
    kl_weight: float = data.setting(0.001, "weight of the KL loss", 0, 1000)
    kl_unit: float = data.setting(0.1, "the KL loss's unit of length, in pages", 0.001, 10)
    iou_weight: float = data.setting(16.0, "weight of an IoU loss on the refined boxes", 0, 1000)
    dropout: float = data.setting(0.0, "share of activations dropped in training", 0, 0.9)
    slots: int = data.setting(0, "most objects in a scene; 0 follows the data (8 for coco)", 0, 64)
    fewest: int = data.setting(2, "fewest objects in a training scene (3 for coco)", 2, 64)
    min_area: float = data.setting(0.0, "drop boxes up to this share of the page (0.02 for coco)", 0, 1)
    sentences: int = data.setting(64, "most relations in a graph", 1, 256)
    pretrain: float = data.setting(0.05, "first share of the run, in which only masked words are learned", 0, 0.99)
    pretrain_lr: float = data.setting(2e-3, "learning rate of that first stage", 1e-9, 1e9)
    finetune_lr: float = data.setting(2e-3, "learning rate of the predictor in the second stage", 0, 1e9)
    lr: float = data.setting(2e-3, "learning rate of the generator and the refiner", 1e-9, 1e9)
    weight_decay: float = data.setting(0.1, "AdamW's weight decay", 0, 10)
    batch: int = data.setting(0, "graphs a step; 0 suits the device and the data", 0, 65536)
    steps: int = data.setting(0, "training steps; 0 suits the size of the data set", 0, 10**9)
    minutes: float = data.setting(0.0, "train by the clock instead of by steps", 0, 10**6)
    seed: int = data.setting(0, "the same seed gives the same run", 0, 2**31)
    temperature: float = data.setting(0.7, "variety of the draws (in training too); 0 gives the likeliest", 0, 10)
    refine: float = data.setting(0.3, "least share of the refiner's correction that is applied", 0, 1)
    tries: int = data.setting(3, "draws of a layout that breaks a geometric relation; the best is kept", 1, 1000)

    def __post_init__(self) -> None:
        data.check_settings(self)
        if self.width % 8:
            raise data.Error(f"--width ({self.width}) must be a multiple of 8")


PAPER: dict[str, Any] = (  # Appendix A.1, without its 50 + 50 epochs. Departures that have no flag remain.
    {"width": 256, "layers": 4, "refiner_layers": 4, "links": False, "dropout": 0.1, "kl_weight": 0.1, "kl_unit": 1.0}
    | {"iou_weight": 0.0, "pretrain": 0.5, "pretrain_lr": 4e-4, "finetune_lr": 1e-5, "lr": 1e-4, "weight_decay": 0.01}
    | {"batch": 64, "temperature": 1.0, "refine": 1.0, "tries": 1}
)

# ---- 2. Graphs -------------------------------------------------------------------------------------------------------

PAD, MASK = 0, 1  # the first two words of data.vocabulary; the classes follow, then the predicates
WORD, OBJECT, SENTENCE, PART = range(4)  # what is known of each word: see to_words


class Graphs(NamedTuple):
    labels: Tensor  # (B, N) each object's word, or PAD
    triples: Tensor  # (B, T, 3) subject index, predicate word (or PAD), object index
    boxes: Tensor  # (B, N, 4) centre x, centre y, w, h in fractions of the page; zeros in a request


def corner(boxes: Tensor) -> Tensor:
    """Centre x, centre y, w, h -> the x, y, w, h of the files."""
    return torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., 2:]], -1)


def to_graphs(layouts: Sequence[data.Layout], model: "LTNet", with_boxes: bool = False) -> Graphs:
    """Layouts as tensors on the model's device, padded to the largest of them."""
    arrays = data.graph_arrays(layouts, model.schema, model.cfg.sentences, with_boxes)
    return Graphs(*(torch.from_numpy(x).to(model.link.device) for x in arrays))


def pick(x: Tensor, index: Tensor) -> Tensor:
    """For each graph, these rows of x: (B, N, D) and (B, M) -> (B, M, D)."""
    return x.gather(1, index[..., None].expand(-1, -1, x.shape[-1]))


def geometric(g: Graphs, model: "LTNet", rng: torch.Generator) -> Graphs:
    """Sentences for plain boxes (Section 4.1): each object takes a random partner, as subject or as object."""
    which, swap = torch.rand(2, *g.labels.shape, generator=rng, device=g.labels.device)
    n, me = (g.labels != PAD).sum(1, keepdim=True), torch.arange(g.labels.shape[1], device=g.labels.device)
    partner = (me + 1 + (which * (n - 1)).long()) % n  # any other object
    s, o = torch.where(swap < 0.5, me, partner), torch.where(swap < 0.5, partner, me)
    word = model.first_predicate + metrics.relation(corner(pick(g.boxes, s)), corner(pick(g.boxes, o)))
    return g._replace(triples=torch.stack([s, word * (g.labels != PAD), o], -1))


def vary(g: Graphs, model: "LTNet", rng: torch.Generator) -> Graphs:
    """A fresh telling of each training scene: its objects and sentences in any order, and sometimes only a part.

    Departure: the paper always tells a whole scene, but people type two objects and one sentence.
    """

    def rand(*shape: int) -> Tensor:
        return torch.rand(shape, generator=rng, device=g.labels.device)

    g = g if model.schema.predicates else geometric(g, model, rng)
    (B, N), T, (s, word, o) = g.labels.shape, g.triples.shape[1], g.triples.unbind(-1)
    # One scene in five loses 30% of its objects and sentences. Multiplying a word by False turns it into PAD.
    leave_out, rank = 0.3 * (rand(B, 1) < 0.2), rand(B, N) + (g.labels == PAD)
    labels = g.labels * ((rand(B, N) >= leave_out) | (rank == rank.amin(1, keepdim=True)))  # one object always stays
    word = word * (labels.gather(1, s) != PAD) * (labels.gather(1, o) != PAD) * (rand(B, T) >= leave_out)
    # Sorting random numbers shuffles. Adding 1 to those of the padding keeps it last.
    objects, sentences = (rank + (labels == PAD)).argsort(1), (rand(B, T) + (word == PAD)).argsort(1)
    moved_to = objects.argsort(1)
    triples = torch.stack([moved_to.gather(1, s), word, moved_to.gather(1, o)], -1)
    return Graphs(labels.gather(1, objects), pick(triples, sentences), pick(g.boxes, objects))


def to_words(g: Graphs) -> Tensor:
    """(B, L, 4) the text that the network reads (Section 3.2). For "person left of dog", with 0 for "none":

        WORD        person  dog  |  person  left of  dog
        OBJECT        1      2   |    1        0      2       tells two dogs apart
        SENTENCE      0      0   |    1        1      1
        PART          0      0   |    1        2      3       the only word order there is: nothing has a position

    Departure: the paper draws a box for every mention of an object. So that one object has one box, even if no
    sentence names it, the text opens with a roll call of the N objects, and those words get the boxes.
    """
    s, predicate, o = g.triples.unbind(-1)
    ids, sentence = (torch.ones_like(x).cumsum(1) for x in (g.labels, s))  # 1, 2, 3, ...
    roll_call = torch.stack([g.labels, ids, 0 * ids, 0 * ids], -1)  # (B, N, 4)
    word = torch.stack([g.labels.gather(1, s), predicate, g.labels.gather(1, o)], -1)  # (B, T, 3)
    obj, part = torch.stack([s + 1, 0 * s, o + 1], -1), torch.ones_like(word).cumsum(-1)
    said = torch.stack([word, obj, sentence[..., None].expand_as(word), part], -1)  # (B, T, 3, 4)
    return torch.cat([roll_call, (said * (predicate != PAD)[..., None, None]).flatten(1, 2)], 1)


def mask_words(words: Tensor, N: int, chosen: Tensor, hide_ids: Tensor) -> Tensor:
    """Hide the `chosen` words, (B, L), and for those in `hide_ids`, their object and part IDs too."""
    word, obj, sentence, part = words.unbind(-1)
    # A word that keeps its object ID could be looked up in the roll call, so it is hidden there as well.
    listed = ((obj[:, :, None] == obj[:, None, :N]) & (chosen & ~hide_ids)[..., None]).any(1)  # (B, N)
    word = word.masked_fill(chosen | F.pad(listed, (0, words.shape[1] - N)), MASK)
    return torch.stack([word, obj * ~(chosen & hide_ids), sentence, part * ~(chosen & hide_ids)], -1)


# ---- 3. Mixtures of Gaussians ----------------------------------------------------------------------------------------


def product(pair: Tensor) -> Tensor:
    return pair[..., 0] * pair[..., 1]  # not .prod(-1), whose gradient makes the host wait for a GPU


class Mixture:
    """A distribution over two numbers (Equation 2): choose one of K Gaussians by its weight, then draw from it.

    One Gaussian would put "the dog is left or right" in the middle. A mixture can keep the two cases apart.
    """

    def __init__(self, output: Tensor) -> None:
        """A layer's (..., 6K) free numbers, bent into the ranges that a mixture needs."""
        output = output.unflatten(-1, (-1, 6))
        self.log_pi = output[..., 0].log_softmax(-1)  # (..., K) weights that sum to 1
        self.mu = 0.5 + output[..., 1:3] / 4  # (..., K, 2) centres, in pages
        self.sigma = 0.005 + F.softplus(output[..., 3:5]) / 4  # (..., K, 2) spreads; the floor forbids a spike
        self.rho = 0.95 * output[..., 5].tanh()  # (..., K) correlations, which tilt the Gaussians

    def log_prob(self, point: Tensor) -> Tensor:
        """ln sum_i pi_i N_i(point), for (..., 2) points. With x and y counted in sigmas from a Gaussian's centre,

        N = exp(-(x^2 + y^2 - 2 rho x y) / (2 (1 - rho^2))) / (2 pi sigma_x sigma_y sqrt(1 - rho^2))
        """
        x, y = ((point[..., None, :] - self.mu) / self.sigma).unbind(-1)  # (..., K) each
        squeeze = 1 - self.rho**2
        exponent = (x**2 + y**2 - 2 * self.rho * x * y) / (2 * squeeze)
        volume = 2 * math.pi * product(self.sigma) * squeeze.sqrt()
        return (self.log_pi - exponent - volume.log()).logsumexp(-1)  # in logs, or a far point would round to 0

    def sample(self, temperature: float, rng: torch.Generator) -> Tensor:
        """Draw a point. A temperature raises the weights, and each Gaussian, to the power 1 / temperature.

        So 1 is the mixture itself, lower narrows each spread by its square root, and 0 is the heaviest one's centre.
        """
        gumbel = -torch.empty_like(self.log_pi).exponential_(generator=rng).clamp(min=1e-30).log()
        k = (self.log_pi + temperature * gumbel).argmax(-1)  # the Gumbel-max trick: the largest is a fair draw
        u, v = torch.randn((2, *self.rho.shape), generator=rng, device=k.device)
        noise = torch.stack([u, self.rho * u + (1 - self.rho**2).sqrt() * v], -1)  # correlated, of unit variance
        return (self.mu + temperature**0.5 * self.sigma * noise).take_along_dim(k[..., None, None], -2).squeeze(-2)

    def mean(self) -> Tensor:
        return (self.log_pi.exp()[..., None] * self.mu).sum(-2)

    def kl(self, unit: float) -> Tensor:
        """Equation 4: sum_i KL(N(mu_i, sigma_i, rho_i) || N(mu_i, unit^2 I)). It pulls each spread towards `unit`.

        It keeps a Gaussian from shrinking onto one training box, as our floor on sigma also does.
        The paper says "unit variance". If the unit is the page, as in its preset, that asks for very wide Gaussians.
        """
        sigma = self.sigma / unit
        return ((sigma**2 / 2 - sigma.log()).sum(-1) - 1 - (1 - self.rho**2).log() / 2).sum(-1)


# ---- 4. The network --------------------------------------------------------------------------------------------------


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


def unless(allowed: Tensor) -> Tensor:
    """An attention bias that forbids what is not allowed."""
    return ~allowed * -1e4


class Layer(nn.Module):
    """A Transformer layer, used by all three parts. `bias` is added to the attention scores before the softmax."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        D, self.heads = cfg.width, cfg.heads
        self.q, self.k, self.v, self.mix = (nn.Linear(D, D) for _ in range(4))
        self.norm1, self.norm2 = nn.LayerNorm(D), nn.LayerNorm(D)
        self.mlp, self.drop = mlp(D, 2 * D, D), nn.Dropout(cfg.dropout)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
        projected = self.q(query), self.k(key), self.v(value)
        q, k, v = (x.unflatten(-1, (self.heads, -1)).transpose(1, 2) for x in projected)  # (B, heads, words, D / heads)
        weights = (q @ k.mT * q.shape[-1] ** -0.5 + bias).softmax(-1)  # (B, heads, queries, keys)
        return (weights @ v).transpose(1, 2).flatten(2)

    def forward(self, h: Tensor, bias: Tensor, memory: Tensor | None = None, guide: Tensor | None = None) -> Tensor:
        """Attend to h itself; also to a `memory`; or to h, with a `guide` deciding who looks at whom."""
        x = self.norm1(h)
        seen = x if memory is None else torch.cat([x, memory], 1)
        query, key = (x, seen) if guide is None else (guide, guide)
        h = h + self.drop(self.mix(self.attend(query, key, seen, bias)))
        return h + self.drop(self.mlp(self.norm2(h)))


class LTNet(nn.Module):
    """Figure 2. `read` is the predictor; `context` and the mixtures' heads, the generator; `correct`, the refiner."""

    def __init__(self, cfg: Config, schema: data.Schema) -> None:
        super().__init__()
        self.cfg, self.schema, D, K = cfg, schema, cfg.width, cfg.components
        self.words, self.first_predicate = data.vocabulary(schema)
        sizes = [len(self.words), schema.slots + 1, cfg.sentences + 1, 4]
        # The predictor (Section 3.2): four embeddings side by side, an encoder, and three heads for masked words.
        self.embeddings = nn.ModuleList(nn.Embedding(n, D * w // 8) for n, w in zip(sizes, (5, 1, 1, 1), strict=True))
        self.encoder, self.norm = nn.ModuleList(Layer(cfg) for _ in range(cfg.layers)), nn.LayerNorm(D)
        self.guess = nn.ModuleList(nn.Linear(D, sizes[i]) for i in (WORD, OBJECT, PART))
        odd = torch.arange(cfg.heads)[:, None, None] % 2
        self.link = nn.Parameter(4.0 * torch.stack([odd, 1 - odd]))  # (2, heads, 1, 1): see `read`
        # The generator (Section 3.3): a one-layer decoder over the boxes so far, and the heads of the mixtures.
        self.previous, self.decoder = nn.Linear(4, D), Layer(cfg)
        self.partner = mlp(2 * D + 8, 2 * D, D)
        self.xy, self.wh, self.disparity = (  # Departure: with `links`, each head has a hidden layer
            mlp(3 * D + extra, D, 6 * K) if cfg.links else nn.Linear(3 * D + extra, 6 * K) for extra in (0, 2, 0)
        )
        # The refiner (Section 3.4).
        self.visual, self.textual, self.residual = nn.Linear(4, D), nn.Linear(3 * D, D), nn.Linear(D + 4, 4)
        self.refiner = nn.ModuleList(Layer(cfg) for _ in range(cfg.refiner_layers))

    def read(self, words: Tensor) -> Tensor:
        """The predictor: (B, L, 4) words -> (B, L, D) features f, each of which knows the whole graph."""
        word, obj, sentence, part = words.unbind(-1)
        obj, part = obj * self.cfg.object_ids, part * self.cfg.part_ids
        h = torch.cat([table(x) for table, x in zip(self.embeddings, (word, obj, sentence, part), strict=True)], -1)
        bias = unless(word != PAD)[:, None, None]
        if self.cfg.links:
            # Departure: learning from ID embeddings that two words name one object is slow. So half the heads start
            # out drawn to words of the same object, and half to words of the same sentence.
            for ids, strength in zip((obj, sentence), self.link, strict=True):
                bias = bias + strength * ((ids[:, :, None] == ids[:, None]) & (ids[:, None] > 0))[:, None]
        with torch.autocast(h.device.type, torch.bfloat16, enabled=data.fast_bfloat16(h.device)):  # words, not places
            for layer in self.encoder:
                h = layer(h, bias)
        return self.norm(h)

    def context(self, g: Graphs, f: Tensor, boxes: Tensor) -> Tensor:
        """c_i = [f_i, the whole graph's f, what the boxes before i tell] (Appendix A.1): (B, n, 3D) for n boxes."""
        n, boxes = boxes.shape[1], 4 * boxes - 2  # boxes enter every layer at about unit size
        present = torch.cat([g.labels != PAD, (g.triples[..., 1] != PAD).repeat_interleave(3, 1)], 1)  # (B, L)
        summary = (f + unless(present)[..., None]).amax(1, keepdim=True)  # (B, 1, D) max pooling
        h = f[:, :n] + self.previous(F.pad(boxes, (0, 0, 1, -1)))  # shifted by one: no box may see itself
        earlier = torch.ones(len(f), 1, n, n, dtype=torch.bool, device=f.device).tril()
        if self.cfg.links:
            h = self.decoder(h + self.messages(g, f, boxes), unless(earlier))
        else:  # the paper's decoder looks at all the words too. Departure: in the same softmax as the boxes
            h = self.decoder(h, unless(torch.cat([earlier, present[:, None, None].expand(-1, 1, n, -1)], -1)), f)
        return torch.cat([f[:, :n], summary.expand(-1, n, -1), F.layer_norm(h, h.shape[-1:])], -1)

    def messages(self, g: Graphs, f: Tensor, boxes: Tensor) -> Tensor:
        """Departure: each sentence hands the box of its earlier object straight to its later one. (B, n, D).

        In "person left of dog", the dog is told the relation, its own role in it, and where the person was put.
        """
        n, (s, predicate, o) = boxes.shape[1], g.triples.unbind(-1)
        f_subject, f_relation, f_object = f[:, g.labels.shape[1] :].unflatten(1, (-1, 3)).unbind(2)  # (B, T, D) each
        box = 2 * pick(boxes, torch.minimum(s, o).clamp(max=n - 1))  # (B, T, 4); past n, nobody is listening yet
        to_subject = (s > o)[..., None]  # a box means the opposite to each role, so each has its own four inputs
        news = [f_relation, torch.where(to_subject, f_subject, f_object), box * to_subject, box * ~to_subject]
        messages = self.partner(torch.cat(news, -1)) * ((predicate != PAD) & (s != o))[..., None]  # (B, T, D)
        address = torch.maximum(s, o)[:, None] == torch.arange(n, device=f.device)[:, None]  # (B, n, T)
        return address.float() @ messages

    def size_given(self, c: Tensor, xy: Tensor) -> Mixture:
        """The second factor of Equation 9: p(x, y, w, h | c) = p(x, y | c) p(w, h | c, x, y)."""
        return Mixture(self.wh(torch.cat([c, 16 * xy - 8], -1)))  # amplified: they are two numbers among hundreds

    def disparities(self, g: Graphs, f: Tensor, c: Tensor) -> Mixture:
        """A relation's word has no box: it predicts subject's centre - object's centre, before either is placed."""
        f_relation, earlier = f[:, g.labels.shape[1] + 1 :: 3], torch.minimum(g.triples[..., 0], g.triples[..., 2])
        so_far = pick(c, earlier)[..., self.cfg.width :]  # (B, T, 2D) that object's context, without its own word
        mixture = Mixture(self.disparity(torch.cat([f_relation, so_far], -1)))
        mixture.mu = mixture.mu - 0.5  # a place lies around the page's middle, but an offset around 0
        return mixture

    def correct(self, g: Graphs, coarse: Tensor, c: Tensor, log_density: Tensor) -> Tensor:
        """The refiner's (B, N, 4) residual. The boxes decide who attends to whom; their contexts are what is passed.

        Equation 7 weights attention to box j by its density e_j: e_j exp(M_ij) / sum_j e_j exp(M_ij). That is a
        softmax of M_ij + ln e_j, so it is one more bias.
        """
        bias = (unless(g.labels != PAD) + log_density.clamp(min=-50) * self.cfg.confidence)[:, None, None]
        boxes = 4 * coarse - 2
        h, guide = self.textual(c), self.visual(boxes)
        for layer in self.refiner:
            h = layer(h, bias, guide=guide)
        residual = self.residual(torch.cat([h / 8, boxes], -1))  # h is damped, so that corrections start out small
        return residual if self.refiner else 0 * residual

    def forward(self, g: Graphs, pretraining: bool, rng: torch.Generator) -> Tensor:
        return loss(self, g, pretraining, rng)  # through `forward`, so that DistributedDataParallel sees it


# ---- 5. The losses ---------------------------------------------------------------------------------------------------


def mean_where(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)


def loss(model: LTNet, g: Graphs, pretraining: bool, rng: torch.Generator) -> Tensor:
    f, total = word_loss(model, g, pretraining, rng)
    if pretraining:
        return total
    total = 0.05 * total + box_loss(model, g, f)  # Departure: the masked words go on, as a side task
    return total + refiner_loss(model, g, f, rng) if model.refiner else total


def word_loss(model: LTNet, g: Graphs, pretraining: bool, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """Equation 1: hide 15% of the sentences' words, and guess them. Returns the features f, and the cross-entropy."""
    words = to_words(g)
    dice = torch.rand(2, *words.shape[:2], generator=rng, device=words.device)
    # After pre-training, only every fourth graph has words hidden: enough that the predictor does not forget how.
    quizzed = torch.arange(len(words), device=words.device)[:, None] % (1 if pretraining else 4) == 0
    chosen = (dice[0] < 0.15) & (words[..., PART] > 0) & quizzed  # (B, L)
    hide_ids = chosen & (dice[1] < 0.3)  # some of them lose their IDs too, and those are guessed as well
    f, errors = model.read(mask_words(words, g.labels.shape[1], chosen, hide_ids)), []
    for head, what, hidden in zip(model.guess, (WORD, OBJECT, PART), (chosen, hide_ids, hide_ids), strict=True):
        errors.append(mean_where(F.cross_entropy(head(f).mT, words[..., what], reduction="none"), hidden))
    return f, torch.stack(errors).sum()


def box_loss(model: LTNet, g: Graphs, f: Tensor) -> Tensor:
    """Equation 6. Each box is learned from the true earlier ones (teacher forcing), so all N take one pass."""
    cfg, objects, sentences, (s, _, o) = model.cfg, g.labels != PAD, g.triples[..., 1] != PAD, g.triples.unbind(-1)
    c, centre, size = model.context(g, f, g.boxes), g.boxes[..., :2], g.boxes[..., 2:]
    xy, wh, apart = Mixture(model.xy(c)), model.size_given(c, centre), model.disparities(g, f, c)

    def fit(mixture: Mixture, truth: Tensor, mask: Tensor) -> Tensor:  # Equations 3 and 4:  -ln p(truth) / K + KL
        return mean_where(-mixture.log_prob(truth) / cfg.components + cfg.kl_weight * mixture.kl(cfg.kl_unit), mask)

    total = fit(xy, centre, objects) + fit(wh, size, objects) + fit(apart, pick(centre, s) - pick(centre, o), sentences)
    # Equation 5: where the subject and the object expect to be should differ by what their relation expects.
    mismatch = pick(xy.mean(), s) - pick(xy.mean(), o) - apart.mean()  # (B, T, 2)
    return total + cfg.relation_weight * mean_where(mismatch.square().sum(-1), sentences)


def refiner_loss(model: LTNet, g: Graphs, f: Tensor, rng: torch.Generator) -> Tensor:
    """Equation 8, as a mean, on layouts that the generator really draws. Its lambdas are YOLO's 5."""
    coarse, log_density = draw_boxes(model, g, f, model.cfg.temperature, rng)
    boxes = coarse + model.correct(g, coarse, model.context(g, f, coarse), log_density)
    miss = boxes[..., :2] - g.boxes[..., :2]  # (B, N, 2) from centre to centre
    size, true = boxes[..., 2:].abs() + 1e-4, g.boxes[..., 2:]  # a size may stray below 0, which has no root
    error = 5 * (miss**2 + (size.sqrt() - true.sqrt()) ** 2).sum(-1)  # roots: a pixel matters more to a small box
    # Departure: squared error finds the mean box, and the box that overlaps the truth most is another one.
    intersection = product(((size + true) / 2 - miss.abs()).minimum(size).minimum(true).clamp(min=0))
    iou = intersection / (product(size) + product(true) - intersection)
    return mean_where(error + model.cfg.iou_weight * (1 - iou), g.labels != PAD)


# ---- 6. Sampling -----------------------------------------------------------------------------------------------------


def on_page(boxes: Tensor) -> Tensor:
    """Trim boxes to the page, leaving at least a hundredth of it each way."""
    start = corner(boxes)[..., :2].clamp(0, 0.99)
    end = (boxes[..., :2] + boxes[..., 2:] / 2).clamp(max=1).maximum(start + 0.01)
    return torch.cat([(start + end) / 2, end - start], -1)


@torch.no_grad()
def draw_boxes(model: LTNet, g: Graphs, f: Tensor, temperature: float, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """The coarse layout, one box after another: (B, N, 4) boxes, and the (B, N) log density of each."""
    boxes, log_density = torch.zeros_like(g.boxes), torch.zeros_like(g.boxes[..., 0])
    for i in range(g.labels.shape[1]):
        c = model.context(g, f, boxes[:, : i + 1])[:, i]  # (B, 3D) the graph, and the boxes so far
        where = Mixture(model.xy(c))
        xy = where.sample(temperature, rng)  # first the centre...
        how_big = model.size_given(c, xy)
        wh = how_big.sample(temperature, rng)  # ...then a size that suits it
        boxes[:, i] = on_page(torch.cat([xy, wh], -1))
        log_density[:, i] = where.log_prob(xy) + how_big.log_prob(wh)
    return boxes, log_density


@torch.no_grad()
def lay_out(model: LTNet, g: Graphs, f: Tensor, cfg: Config, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """Draw, refine, and draw again where a geometric relation is broken: (B, N, 4) coarse and refined boxes."""
    rule = [data.RELATIONS.index(w) if w in data.RELATIONS else -1 for w in map(data.fold, model.words)]
    wanted = torch.tensor(rule, device=f.device)[g.triples[..., 1]]  # (B, T); -1 for "rides", which no rule can check
    best, broken = f.new_zeros(2, *g.boxes.shape), torch.full_like(wanted[:, 0], 10**6)
    for _ in range(cfg.tries if cfg.temperature else 1):  # Departure, if over 1: the paper never checks
        todo = broken.nonzero()[:, 0]  # the graphs whose best layout so far breaks something
        if not len(todo):
            break
        part = Graphs(*(x[todo] for x in g))
        coarse, log_density = draw_boxes(model, part, f[todo], cfg.temperature, rng)
        # Departure: the refiner's loss asks every sample of a graph to become the one true layout, so its full
        # correction makes them all alike. That is just right at temperature 0; above it, we go part of the way.
        residual = model.correct(part, coarse, model.context(part, f[todo], coarse), log_density)
        refined = on_page(coarse + max(cfg.refine, 1 - cfg.temperature) * residual)
        found = metrics.relation(*(corner(pick(refined, part.triples[..., k])) for k in (0, 2)))
        count = ((found != wanted[todo]) & (wanted[todo] >= 0)).sum(1)
        better = count < broken[todo]
        best[:, todo[better]], broken[todo[better]] = torch.stack([coarse, refined])[:, better], count[better]
    return best[0], best[1]


def batches(graphs: Sequence[data.Layout], size: int) -> Iterator[list[int]]:
    """Indices of the graphs, `size` at a time. Graphs of like size go together, so that little is padding."""
    order = sorted(range(len(graphs)), key=lambda i: len(graphs[i]) + 3 * len(graphs[i].relations))
    return (order[i : i + size] for i in range(0, len(order), size))


@torch.no_grad()
def generate(
    model: LTNet, graphs: Sequence[data.Layout | str], seed: int = 0, coarse: bool = False, **sampling: Any
) -> list[data.Layout]:
    """One layout for each graph: typed text, or a Layout's labels and relations. Any [MASK] is filled in first.

    `coarse` returns the boxes as they were before the refiner. `sampling` overrides temperature, refine or tries.
    """
    cfg, rng = replace(model.cfg, **sampling), torch.Generator(model.link.device).manual_seed(seed)
    results = [fill_in(model, data.parse_graph(a, model.schema) if isinstance(a, str) else a)[0] for a in graphs]
    for index in batches(results, 256):
        g = to_graphs([results[i] for i in index], model)
        before, after = lay_out(model, g, model.read(to_words(g)), cfg, rng)
        for i, xywh in zip(index, corner((before if coarse else after).cpu().double()).numpy(), strict=True):
            results[i] = data.place(results[i], xywh, model.schema, i + 1)
    return results


@torch.no_grad()
def fill_in(model: LTNet, a: data.Layout) -> tuple[data.Layout, list[str]]:
    """Replace each [MASK] in turn by its likeliest word (Figure 5b). Also returns the top guesses, as text."""
    names, first, notes = model.words, model.first_predicate, []
    for k, name in enumerate([*a.labels, *(p for _, p, _ in a.relations)]):
        if data.fold(name) == "[mask]":
            words, t = to_words(to_graphs([a], model)), k - len(a)  # t: which relation, if it is one
            place = (words[0, :, OBJECT] == k + 1).nonzero()[-1, 0] if t < 0 else len(a) + 3 * t + 1
            start, stop = (2, first) if t < 0 else (first, len(names))
            chance = model.guess[0](model.read(words))[0, place, start:stop].softmax(-1)
            top = [(names[start + i], chance[i].item()) for i in chance.argsort(descending=True)[:5].tolist()]
            labels = [top[0][0] if i == k else label for i, label in enumerate(a.labels)]
            relations = [(s, top[0][0] if i == t else p, o) for i, (s, p, o) in enumerate(a.relations)]
            a = replace(a, labels=labels, relations=relations)
            notes.append("[MASK]: " + ", ".join(f"{word} {p:.0%}" for word, p in top))
    return a, notes


def load(path: str | Path | None = None, device: str | None = None) -> LTNet:
    """The model in a checkpoint; by default, the one pretrained on COCO."""
    return data.load_model(path, "ltnet", LTNet, Config, device)


# ---- 7. Training -----------------------------------------------------------------------------------------------------


def train(run: data.Run, dataset: data.Dataset) -> LTNet:
    """Both stages: masked words alone, then everything. Returns the running average of the weights."""
    cfg, device, size = run.cfg, run.device, len(dataset.train)
    cfg.batch = cfg.batch or (128 if size > 10_000 else 32) * (4 if device.type == "cuda" else 1)
    if not cfg.steps and not cfg.minutes:  # a small set is learned sooner, and after that only memorised
        cfg.steps = int(min(5000, max(600, 32 * size**0.5)))
    model = LTNet(cfg, dataset.schema).to(device)
    average = copy.deepcopy(model).eval().requires_grad_(False)
    weights, averaged = list[Tensor](model.parameters()), list[Tensor](average.parameters())
    # The whole set lives on the device, in up to 32 equal groups by length. Each step draws from one of them.
    parts = batches(dataset.train, math.ceil(size / min(32, 1 + size // cfg.batch)))
    groups = [to_graphs([dataset.train[i] for i in part], model, with_boxes=True) for part in parts]
    predictor = [p for part in (model.embeddings, model.encoder, model.norm, model.guess) for p in part.parameters()]
    split: Any = [{"params": predictor}, {"params": [p for p in weights if all(p is not q for q in predictor)]}]
    adamw = torch.optim.AdamW(split, weight_decay=cfg.weight_decay, fused=True)
    run.start(dataset, network=model, weights=average, adamw=adamw)  # on --resume, this restores all of them

    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")  # TF32, for what autocast leaves in float32
    network = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True) if run.world > 1 else model
    for layer in [*model.encoder, model.decoder, *model.refiner] if run.compile else []:
        layer.compile(dynamic=True)  # by layer, and with no CUDA graphs: the shapes change from call to call

    @torch.no_grad()
    def held_out_loss() -> float:
        rng = torch.Generator(device).manual_seed(0)  # the same graphs every time, so that the curve is smooth
        g = vary(to_graphs(dataset.val[:512], average, True), average, rng)
        return average(g, run.done() < cfg.pretrain, rng).item()

    shown = with_relations(average, dataset.train[:8])
    for done in run.steps(held_out_loss, preview=lambda: generate(average, shown)):  # it reports and saves in between
        if cfg.dropout:
            torch.manual_seed(run.rng.initial_seed() + 2**30)  # dropout has no generator of its own
        # Strides of the golden ratio visit every group equally often, with no runs of short graphs or of long ones.
        group, pretraining = groups[int(run.step * 0.618 % 1 * len(groups))], done < cfg.pretrain
        index = torch.randint(len(group.labels), (cfg.batch,), generator=run.rng, device=device)
        total = network(vary(Graphs(*(x[index] for x in group)), model, run.rng), pretraining, run.rng)
        model.zero_grad()
        total.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)  # a narrow Gaussian that misses has a huge gradient
        # In each stage the learning rate rises (for a fifth, then for a tenth, of it) and falls in a straight line.
        through = done / cfg.pretrain if pretraining else (done - cfg.pretrain) / (1 - cfg.pretrain)
        warm = 0.2 if pretraining else 0.1
        for part, lr in zip(adamw.param_groups, (cfg.finetune_lr, cfg.lr), strict=True):
            part["lr"] = (cfg.pretrain_lr if pretraining else lr) * min(through / warm, (1 - through) / (1 - warm))
        adamw.step()
        with torch.no_grad():  # Departure: the average looks back over about the last twentieth of the run so far
            torch._foreach_lerp_(averaged, weights, min(1.0, 20 / (run.step + 1)))
        run.losses.append(total.detach())
    return average


# ---- 8. Results ------------------------------------------------------------------------------------------------------


def with_relations(model: LTNet, layouts: list[data.Layout]) -> list[data.Layout]:
    """Layouts as scene graphs: as they are, or for plain boxes, with one fixed draw of the geometric relations."""
    if model.schema.predicates or not layouts:
        return layouts
    g, names = to_graphs(layouts, model, True), model.words
    triples = geometric(g, model, torch.Generator(g.labels.device).manual_seed(0)).triples.tolist()
    told = ([(s, names[p], o) for s, p, o in rows if p != PAD] for rows in triples)
    return [replace(a, relations=relations) for a, relations in zip(layouts, told, strict=True)]


@torch.no_grad()
def quiz(model: LTNet, graphs: list[data.Layout]) -> tuple[Tensor, Tensor, Tensor]:
    """Table 4: hide one word of each graph. Returns the (B, L, 4) words, which are hidden, and three guesses each."""
    words, N = to_words(to_graphs(graphs, model)), max(map(len, graphs))
    dice = torch.rand(words.shape[:2], generator=torch.Generator().manual_seed(0)).to(words.device)
    dice = dice * (words[..., PART] > 0)
    chosen, guesses = (dice == dice.amax(1, keepdim=True)) & (dice > 0), []
    for w, c in zip(words.split(128), chosen.split(128), strict=True):  # a few at a time, to bound the memory
        with_ids, without = (model.read(mask_words(w, N, c, c & hide))[c] for hide in (False, True))
        heads = zip(model.guess, (with_ids, without, without), strict=True)
        guesses.append(torch.stack([head(f).argmax(-1) for head, f in heads], -1))
    return words, chosen, torch.cat(guesses)


def evaluate(model: LTNet, dataset: data.Dataset, out: Path) -> None:
    train = with_relations(model, metrics.draw_from(dataset.train, 5000))
    real = with_relations(model, metrics.draw_from(dataset.test, 5000)) or train
    tables = metrics.evaluate_graphs(partial(generate, model), real, dataset, out, model.cfg.seed)
    if all(any(a.relations for a in part) for part in (real, train)):
        tables["Masked words"] = metrics.masked_words(*quiz(model, real), to_words(to_graphs(train, model)))
    metrics.publish(tables, out)


# ---- 9. The command line ---------------------------------------------------------------------------------------------


def begin(args: Any) -> tuple[data.Run, data.Dataset]:
    """The run that a command line asks for, and its data."""
    coco = (args.dataset or "").lower() in ("coco", "coco-stuff")  # filtered as in the paper's code
    run = data.Run("ltnet", Config, PAPER, args, "scenes", {"slots": 8, "fewest": 3, "min_area": 0.02} if coco else {})
    cfg, dataset = run.cfg, data.load(run.source, run.cfg.slots, run.cfg.fewest, run.cfg.min_area, run.cfg.sentences)
    if dataset.schema.lines or dataset.schema.slots > 64:
        raise data.Error(f"{run.source}: LT-Net lays out boxes, not segments, and at most 64 a scene (see --slots)")
    stated = [len(a.relations) for a in dataset.train + dataset.val + dataset.test if a.relations]
    own = f"the data's own relations, which {len(stated):,} layouts state"
    dataset.report += f"\n  learning {own if stated else 'the six geometric relations, drawn from the boxes'}"
    # Plain boxes get one sentence an object. Unless --sentences says more, make room for no more than training shows.
    needed = max(stated, default=dataset.schema.slots)
    cfg.sentences = max(needed, cfg.sentences) if args.sentences or args.resume else needed
    return run, dataset


def main() -> None:
    args = data.arguments(__doc__, Config, sampling=["temperature", "refine", "tries"], graphs=True)
    if args.command == "sample":
        model = load(args.checkpoint, args.device)
        samples = data.graph_command(args, model.schema, partial(fill_in, model), partial(generate, model))
        return metrics.print_broken(samples)
    run, dataset = begin(args)
    model = train(run, dataset)
    if run.rank == 0:
        evaluate(model, dataset, run.out)


def cli() -> None:
    data.run_command(main)


if __name__ == "__main__":
    cli()
