"""Layouts in and out: all that the models share, and nothing that is a model.

    python data.py publaynet        counts, what was dropped and why, a picture, layouts.jsonl
    python data.py my.jsonl         the same for a file of your own, or for a COCO JSON export

Sections: 1 the record, 2 files, 3 built-in sets, 4 data sets, 5 layouts as tensors, 6 pictures, 7 runs.
To follow a model, you need only `Layout` and section 5.
"""

import argparse
import gc
import hashlib
import io
import itertools
import json
import math
import os
import random
import re
import signal
import sys
import textwrap
import threading
import time
import unicodedata
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from difflib import SequenceMatcher, get_close_matches
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:  # matplotlib is slow to import, so only the functions that draw pay for it
    from matplotlib.figure import Figure

MAX_ELEMENTS, MAX_CLASSES = 256, 255  # what a model can be trained on
MAX_READ = 2000  # elements in one layout of any file: scores compare every pair of them

# ---- 1. The record ---------------------------------------------------------------------------------------------------


class Error(ValueError):
    """A problem that the user can mend. Commands print it as one line, with no traceback."""


@dataclass(slots=True, eq=False)
class Layout:
    """One page, in pixels from the top left. In a request to a model, None (or NaN) means "you choose"."""

    labels: list[Any]  # (n,) class names; every segment is called "line"
    boxes: Any = None  # (n, 4) x, y, w, h
    width: float = math.nan
    height: float = math.nan
    id: str = ""
    relations: Sequence[tuple[int, str, int]] = ()  # subject index, predicate, object index
    lines: Any = None  # (n, 4) x0, y0, x1, y1, in a drawing of segments; it then has no boxes
    given: Sequence[bool] = ()  # which elements a model was handed whole: pictures hatch them
    mended: int = 0  # elements that a model made empty or off the page, and `from_rows` put right: scores count them

    def __post_init__(self) -> None:
        if self.lines is not None:
            self.lines = np.asarray(self.lines, float).reshape(-1, 4)
        elif self.boxes is None:
            self.boxes = np.full((len(self.labels), 4), np.nan)
        else:
            self.boxes = np.asarray(self.boxes, float).reshape(-1, 4)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def shapes(self) -> np.ndarray:
        return self.boxes if self.lines is None else self.lines

    def select(self, index: Sequence[int]) -> "Layout":
        """These elements, in this order, and the relations among them."""
        new = {old: i for i, old in enumerate(index)}
        relations = [(new[s], p, new[o]) for s, p, o in self.relations if s in new and o in new]
        shapes: Any = {"boxes" if self.lines is None else "lines": self.shapes[list(index)]}
        return replace(self, labels=[self.labels[i] for i in index], relations=relations, given=(), **shapes)


def flatten(layouts: Sequence[Layout]) -> tuple[np.ndarray, np.ndarray]:
    """All E elements as (E, 4) x, y, w, h in fractions of their page, and (E,) the layout that each is from.

    A segment is its first end and the step to the other, so its w and h may be negative.
    """
    owner = np.repeat(np.arange(len(layouts)), [len(a) for a in layouts])
    pages = np.array([(a.width, a.height) * 2 for a in layouts], float).reshape(-1, 4)
    xywh = np.concatenate([np.empty((0, 4)), *(a.shapes for a in layouts)]) / pages[owner]
    if layouts and layouts[0].lines is not None:
        xywh[:, 2:] -= xywh[:, :2]
    return xywh, owner


def faults(xywh: np.ndarray, lines: bool) -> dict[str, np.ndarray]:
    """Which of these elements are faulty, by cause. The margin of 0.2% forgives a tool's rounding."""
    size, ends = xywh[:, 2:], np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])
    empty = (size == 0).all(1) if lines else (size <= 0).any(1)
    return {"empty or inverted": empty, "off the page": ~empty & (abs(ends - 0.5) > 0.502).any(1)}


@cache
def fold(name: str) -> str:
    """The form in which names are compared: "Text " and "text" are one class, however an accent was typed."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find(name: str, names: Sequence[str], what: str = "label") -> int:
    """The index of a name; for one that is not there, an error with the nearest that are."""
    table = _table(tuple(names))
    if fold(name) not in table:
        near = ", ".join(names[table[k]] for k in get_close_matches(fold(name), table, n=5, cutoff=0))
        raise Error(f"unknown {what} {name!r}; the nearest that the model knows: {near}")
    return table[fold(name)]


@cache
def _table(names: tuple[str, ...]) -> dict[str, int]:
    return {fold(name): i for i, name in enumerate(names)}


# ---- 2. Files --------------------------------------------------------------------------------------------------------

RELATIONS = ["left of", "right of", "above", "below", "inside", "surrounding"]  # see metrics.relation
PUBLAYNET = ["text", "title", "list", "table", "figure"]
RICO = (
    "Text,Image,Icon,Text Button,List Item,Input,Background Image,Card,Web View,Radio Button,Drawer,Checkbox,"
    "Advertisement,Modal,Pager Indicator,Slider,On/Off Switch,Button Bar,Toolbar,Number Stepper,Multi-Tab,"
    "Date Picker,Map View,Video,Bottom Navigation"
).split(",")


@contextmanager
def at(where: object) -> Iterator[None]:
    """Whatever is wrong with the input that is read inside becomes one error, which says where."""
    try:
        yield
    except UnicodeDecodeError:
        raise Error(f"{where}: this is not UTF-8 text; save it as UTF-8") from None
    except json.JSONDecodeError as e:
        place = f"line {e.lineno}, column {e.colno}" if "\n" in e.doc else f"column {e.colno}"
        raise Error(f"{where}: broken or cut JSON at {place} ({e.msg})") from None
    except KeyError as e:
        raise Error(f"{where}: {e} is missing") from None
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError, RecursionError) as e:
        raise Error(f"{where}: {e}") from None


def _name(label: Any) -> str:
    if type(label) not in (str, int) or label == "":
        raise Error(f"{label!r} is not a name: use text or a whole number")
    return sys.intern(str(label))  # one copy of each name, however many boxes carry it


def parse(record: Any, geometry: bool = True) -> Layout:
    """Check one record of the layout format. Without `geometry`, its boxes are never looked at."""
    if not isinstance(record, dict):
        raise Error('expected one layout: {"width": ..., "height": ..., "boxes": [...], "labels": [...]}')
    r = {key.lower(): value for key, value in record.items()}
    kind = "lines" if r.get("lines") is not None and not r.get("boxes") else "boxes"
    page = [float(r[key] if geometry else r.get(key, "nan")) for key in ("width", "height")]
    if not all(0 < side < math.inf for side in page) and (geometry or "width" in r or "height" in r):
        raise Error(f"the page is {page[0]:g} x {page[1]:g}; its width and height must be above 0")
    if kind == "boxes" and not isinstance(r["labels"], list):
        raise Error("'labels' must be a list of names")
    labels = ["line"] * len(r["lines"]) if kind == "lines" else list(map(_name, r["labels"]))
    if len(labels) > MAX_READ:
        raise Error(f"{len(labels):,} elements in one layout; the limit is {MAX_READ:,}")
    shapes: dict[str, Any] = {}
    if geometry:
        if not all(type(row) is list and len(row) == 4 for row in r[kind]):
            raise Error(f"each of the {kind} must be a list of four numbers")
        if len(r[kind]) != len(labels):
            raise Error(f"{len(r[kind])} boxes but {len(labels)} labels")
        shapes[kind] = np.array(r[kind], float)
        if not np.isfinite(shapes[kind]).all():
            raise Error(f"the {kind} hold NaN, null or infinity")
    for t in r.get("relations") or ():
        if not (type(t) is list and len(t) == 3 and all(type(i) is int and 0 <= i < len(labels) for i in t[::2])):
            raise Error(f"relation {t} is not [subject, predicate, object] with indices from 0 to {len(labels) - 1}")
    relations = [(s, _name(p), o) for s, p, o in r.get("relations") or ()]
    return Layout(labels, width=page[0], height=page[1], id=str(r.get("id", "")), relations=relations, **shapes)


def read_jsonl(path: Path, geometry: bool = True) -> list[Layout]:
    layouts: list[Layout] = []
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            with at(f"{path}, line {number}"):
                if text := line.decode("utf-8-sig").strip():
                    layout = parse(json.loads(text), geometry)
                    layout.id = layout.id or str(len(layouts) + 1)
                    layouts.append(layout)
                    if (layout.lines is None) != (layouts[0].lines is None):
                        raise Error("one file holds either boxes or lines, not both")
    return layouts


def read_coco(path: Path, id_key: str = "file_name", by_id: bool = False) -> list[Layout]:
    """COCO JSON: a list of images, a list of categories, and a list of boxes that point into both."""

    def slim(entry: dict[str, Any]) -> dict[str, Any]:  # the masks are most of the file, and we need none
        entry.pop("segmentation", None)
        return entry

    with at(f"{path} (read as COCO JSON; one layout a line goes in a .jsonl file)"):
        coco = json.loads(path.read_text("utf-8-sig"), object_hook=slim)
        names = {str(c["id"]): c["name"] for c in coco["categories"]}
        images = sorted(coco["images"], key=lambda image: image["id"]) if by_id else coco["images"]
        pages = {str(i["id"]): i | {"id": i.get(id_key, i["id"]), "boxes": [], "labels": []} for i in images}
        boxes = [(k, a) for k, a in enumerate(coco["annotations"], 1) if a.get("iscrowd") not in (1, "1")]
        if len(pages) < len(images):
            raise Error("two images have the same id")
    if crowds := len(coco["annotations"]) - len(boxes):
        print(f"{path}: left out {crowds:,} crowd regions, which are not single objects", file=sys.stderr)
    for k, a in boxes:
        image, category = str(a.get("image_id")), str(a.get("category_id"))
        if image not in pages or category not in names:
            raise Error(f"{path}, annotation {k}: image {image} or category {category} is not listed in the file")
        pages[image]["boxes"].append(a.get("bbox"))
        pages[image]["labels"].append(names[category])
    layouts = []
    for page in pages.values():
        with at(f"{path}, image {page['id']}"):
            layouts.append(parse(page))
    return layouts


def load_tensors(path: Path, stand_ins: Sequence[Any] = ()) -> Any:
    """torch.load, in the form that cannot run code."""
    with path.open("rb") as file, torch.serialization.safe_globals(list(stand_ins)), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            if zipfile.is_zipfile(file) and zipfile.ZipFile(file).testzip():  # torch ignores the file's checksums
                raise ValueError
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # a damaged file can fail anywhere in the unpickler, with any exception
            raise Error(f"{path}: cut short, damaged, or not the kind of .pt file that is needed here") from None


def read_layoutdm(path: Path) -> list[Layout]:
    """LayoutDM's .pt pickles torch_geometric objects. Empty classes under their names receive the fields."""
    classes = [(type(n, (), {}), f"torch_geometric.data.{n}") for n in ("data.Data", "storage.GlobalStorage")]
    loaded = load_tensors(path, [*classes, (lambda *_: {}, "collections.defaultdict"), dict])
    with at(f"{path} (read as a LayoutDM data set)"):
        store, cuts = loaded[0]._store._mapping, loaded[1]["x"].tolist()
        names = PUBLAYNET if store["y"].max() < len(PUBLAYNET) else RICO  # the file has no class names
        labels, xywh = [names[y] for y in store["y"].tolist()], store["x"].double().numpy()
        xywh[:, :2] -= xywh[:, 2:] / 2  # it stores centres
        pages = np.array([store["attr"]["width"], store["attr"]["height"]], float).T.tolist()
        if not np.isfinite(xywh).all() or not np.min(pages) > 0:
            raise Error("it holds NaN or a page of no size")
        spans = zip(cuts[:-1], cuts[1:], pages, store["attr"]["name"], strict=True)
        return [Layout(labels[a:b], xywh[a:b] * (w, h, w, h), w, h, str(id)) for a, b, (w, h), id in spans]


def read(path: str | Path, geometry: bool = True) -> list[Layout]:
    """Every layout of a file as it stands: LayoutDM's .pt, COCO's .json, or else JSON Lines."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise Error(f"{path}: no such file")
    reader: Any = {".pt": read_layoutdm, ".json": read_coco}.get(path.suffix.lower())
    collecting = gc.isenabled()
    gc.disable()  # it would search millions of new lists for cycles, again and again: half of the time
    try:
        layouts = reader(path) if reader else read_jsonl(path, geometry)
    finally:
        if collecting:
            gc.enable()
    if not layouts:
        raise Error(f"{path}: the file holds no layouts")
    return layouts


def write_bytes(path: str | Path, content: bytes) -> None:
    """Write beside the target, then rename: a crash or a full disk leaves the old file whole."""
    partial = Path(f"{path}.partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as e:
        raise Error(f"could not write {path} ({e.strerror}); any earlier file of that name is unchanged") from None
    finally:
        partial.unlink(missing_ok=True)


def write(path: str | Path, layouts: Sequence[Layout]) -> None:
    """Save layouts as JSON Lines."""
    text = []
    for a in layouts:
        record: dict[str, Any] = {"id": a.id}
        record |= {key: int(v) if v == int(v) else v for key, v in (("width", a.width), ("height", a.height))}
        record |= {"boxes": a.boxes.tolist(), "labels": a.labels} if a.lines is None else {"lines": a.lines.tolist()}
        record |= {"relations": a.relations} if a.relations else {}
        text.append(json.dumps(record, ensure_ascii=False, allow_nan=False) + "\n")
    write_bytes(path, "".join(text).encode("utf-8", "backslashreplace"))


def save_tensors(path: str | Path, content: Any) -> None:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_bytes(path, buffer.getvalue())


def parse_graph(text: str, schema: "Schema") -> Layout:
    """Read "person#1 left of person#2; hot dog inside [MASK]". The model's vocabulary says where each name ends."""
    things, predicates = ["[MASK]", *schema.labels], ["[MASK]", *(schema.predicates or RELATIONS)]
    objects: dict[tuple[str, str], int] = {}
    relations = []

    def fit(words: list[str], names: list[str]) -> float:  # 1 for a known name, less for a near miss
        phrase = re.sub(r"#\w+$", "", " ".join(words))
        near = (0.9 * SequenceMatcher(None, phrase, fold(name)).ratio() for name in names)
        return 1.0 if phrase in _table(tuple(names)) else max(near)

    def thing(words: list[str]) -> int:  # "dog" is "dog#1", but each bare [MASK] is another object
        phrase, number, *_ = *re.split(r"#(\w+)$", " ".join(words)), ""
        name = things[find(phrase, things, "object")]
        return objects.setdefault((name, number or ("1" if name != "[MASK]" else f" {len(objects)}")), len(objects))

    sentences = re.split(r"[;\n]" if "," in "".join(things) else r"[;,\n]", text)
    for sentence in filter(None, (re.sub(" ?# ?", "#", fold(s)).rstrip(".") for s in sentences)):
        if len(words := sentence.split()) > 12 or len(sentence) > 200:
            raise Error(f"{sentence[:40]!r}... is too long: put ';' between one relation and the next")
        if len(words) == 2 and fit(words, things) < 0.8:
            raise Error(f"cannot read {sentence!r}: write an object alone, or an object, a relation and an object")
        if len(words) < 3 or fit(words, things) == 1:
            thing(words)
            continue
        cuts = [(words[:i], words[i:j], words[j:]) for i, j in itertools.combinations(range(1, len(words)), 2)]
        s, p, o = max(cuts, key=lambda cut: sum(map(fit, cut, (things, predicates, things))))
        relations.append((thing(s), predicates[find(" ".join(p), predicates, "relation")], thing(o)))
        if relations[-1][0] == relations[-1][2]:
            raise Error(f"{sentence!r} relates an object to itself; number two of a kind, as in dog#1 and dog#2")
    if not objects:
        raise Error('the graph is empty; write it like "person left of dog; umbrella above person"')
    return Layout([name for name, _ in objects], relations=relations)


def numbered(labels: list[str]) -> list[str]:
    return [name + f"#{labels[: i + 1].count(name)}" * (labels.count(name) > 1) for i, name in enumerate(labels)]


def describe(a: Layout, relations: Sequence[tuple[int, str, int]] = ()) -> str:
    """A scene graph, or just these of its relations, in the form that parse_graph reads."""
    names = numbered(a.labels)
    alone = [name for i, name in enumerate(names) if not relations and all(i not in t[::2] for t in a.relations)]
    return "\n".join([f"{names[s]} {p} {names[o]}" for s, p, o in relations or a.relations] + alone)


# ---- 3. Built-in sets: made up, seeded, and always called synthetic --------------------------------------------------


def synthetic_page(rng: random.Random) -> Layout:
    """A page of an article: perhaps a figure across the top, then blocks poured into one or two columns."""
    margin, top, columns = rng.choice([50, 60, 72]), rng.choice([56, 72]), rng.choice([1, 2, 2])
    boxes, labels = [], []

    def pour(x: float, y: float, w: float, kind: str) -> float:
        """Set one block at (x, y), with its caption or first paragraph; return where the next one starts."""
        heights = {"title": 12, "text": 12 * rng.randint(5, 18), "list": 12 * rng.randint(4, 9)}
        block = [(kind, heights.get(kind, rng.randint(120, 260)))]
        block += {"title": [("text", heights["text"])], "figure": [("text", 24)], "table": [("text", 12)]}.get(kind, [])
        if y + sum(h + 8 for _, h in block) > 720:  # no room for it: one paragraph ends the column
            block = [("text", int(740 - y))]
        for label, h in block:
            indent = 14 * (label == "list")
            boxes.append([x + indent, y, round(w * rng.uniform(0.3, 0.8)) if label == "title" else w - indent, h])
            labels.append(label)
            y += h + 8
        return y

    start = pour(margin, top, 612 - 2 * margin, rng.choice(["figure", "table"])) if rng.random() < 0.35 else top
    w = (612 - 2 * margin - 18 * (columns - 1)) / columns
    for column in range(columns):
        y = start
        while y < 730:
            y = pour(margin + column * (w + 18), y, w, rng.choices(PUBLAYNET, [12, 5, 1, 1, 2])[0])
    return Layout(labels, boxes, 612, 792) if len(labels) <= 16 else synthetic_page(rng)


def synthetic_room(rng: random.Random) -> Layout:
    """A room in one-point perspective: the far wall, its four edges to the frame, a window and a door."""
    u = rng.uniform
    left, top, right, bottom, eye = u(90, 190), u(60, 150), u(320, 420), u(340, 440), np.array([u(230, 280), 250])
    wall = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])

    def nearer(point: np.ndarray, share: float) -> np.ndarray:  # along the ray from the vanishing point to the frame
        return point + share * (point - eye) * np.min(np.where(point > eye, 512 - point, point) / abs(point - eye))

    paths = [[*wall, wall[0]], *([corner, nearer(corner, 1)] for corner in wall)]
    if rng.random() < 0.8:
        x0, y0, x1, y1 = left + u(20, 50), top + u(25, 60), right - u(20, 50), bottom - u(70, 110)
        paths.append([(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)])
    for foot in wall[2:]:
        if rng.random() < 0.6:
            back, front, lintel = nearer(foot, u(0.15, 0.3)), nearer(foot, u(0.6, 0.85)), top + 0.3 * (bottom - top)
            heads = [(p[0], eye[1] + (lintel - eye[1]) * (p[0] - eye[0]) / (foot[0] - eye[0])) for p in (back, front)]
            paths.append([back, *heads, front])
    lines = np.round([[*a, *b] for path in paths for a, b in itertools.pairwise(path)], 2).clip(0, 512)
    return Layout(["line"] * len(lines), None, 512, 512, lines=lines)


def synthetic_scene(rng: random.Random) -> Layout:
    """Sky over grass, with a few things that stand on the grass and look larger when nearer."""
    horizon = rng.uniform(160, 280)
    sizes = {"person": (70, 190), "dog": (100, 70), "tree": (150, 250), "house": (230, 190), "car": (210, 90)}
    boxes, labels = [[0, 0, 640, horizon], [0, horizon, 640, 480 - horizon]], ["sky", "grass"]
    for label in rng.choices(list(sizes), k=rng.randint(1, 4)):
        foot = rng.uniform(horizon + 60, 470)
        w, h = (side * foot / 480 * rng.uniform(0.85, 1.15) for side in sizes[label])
        boxes.append([rng.uniform(0, 640 - w), foot - h, w, h])
        labels.append(label)
    return Layout(labels, np.round(boxes, 2), 640, 480)


BUILT_IN = {"synthetic": (synthetic_page, 1600), "rooms": (synthetic_room, 4000), "scenes": (synthetic_scene, 4000)}

# ---- 4. Data sets: finding, splitting, cleaning ----------------------------------------------------------------------

NAMED = {  # name: (most elements in a layout, or 0 to follow the data; where the native files are)
    "publaynet": (16, "https://huggingface.co/datasets/puar-playground/LACE/resolve/main/datasets.tar.gz"),
    "rico": (25, "https://storage.googleapis.com/crowdstf-rico-uiuc-4540/rico_dataset_v0.1/semantic_annotations.zip"),
    "coco": (25, "http://images.cocodataset.org/annotations/annotations_trainval2017.zip"),
    "coco-stuff": (25, "http://images.cocodataset.org/annotations/{,stuff_}annotations_trainval2017.zip (both)"),
    "magazine": (0, "the project page of Zheng et al. 2019, 'Content-aware generative modeling of graphic design'"),
    "textlogo3k": (20, "the link at https://github.com/yizhiwang96/TextLogoLayout"),
    "wireframe": (0, "https://huggingface.co/yichaozhou/lcnn/resolve/main/Data/wireframe_raw.tar.xz"),
    "vg-msdn": (0, "the link at https://github.com/yikang-li/FactorizableNet"),
    "vrd": (0, "https://cs.stanford.edu/people/ranjaykrishna/vrd/json_dataset.zip"),
}
SAMPLE_URL = (
    "https://raw.githubusercontent.com/b29201746/LayoutDM/5db68bb166a24d7d70f445682e07591199dd3108"
    "/datasets/publaynet-max25/processed/test.pt"
)
SAMPLE_SHA256 = "392ca5119d1d8c21878f43fb9214cca705a9600e10dfac744a5624a9a48c8e73"


def home() -> Path:
    """Where named data sets live: LAYOUT_DATA, or else the user's cache folder."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    return Path(os.environ.get("LAYOUT_DATA") or Path(cache, "minlayout")).expanduser()


def download_sample(path: Path) -> None:
    import http.client
    import urllib.request

    print(f"Downloading the PubLayNet sample (4 MB) to {path}", file=sys.stderr)
    try:
        with urllib.request.urlopen(SAMPLE_URL, timeout=5) as response:
            content = response.read(8_000_000)
        if hashlib.sha256(content).hexdigest() != SAMPLE_SHA256:  # checked in memory: a bad file never lands
            raise OSError("what arrived is cut short or is another file")
    except (OSError, http.client.HTTPException) as e:
        raise Error(
            f"could not download PubLayNet ({e}). Save {SAMPLE_URL} as {path}. "
            "Plain `python dolfin.py` needs no download."
        ) from None
    write_bytes(path, content)


def layout_files(folder: Path) -> list[Path]:
    return [f for f in sorted(folder.glob("*")) if f.suffix.lower() in (".jsonl", ".json", ".pt")]


def fetch(source: str) -> tuple[str, dict[str, list[Layout]]]:
    """What a name, file or folder is, in words, and its layouts as they stand: by split, or under "all"."""
    name = source.lower()
    if name in BUILT_IN:
        if Path(source).is_file() or any(f.stem != "samples" for f in layout_files(Path(source))):
            raise Error(f"{source!r} is a built-in synthetic set, and also here: for your own, write ./{source}")
        (make, count), rng = BUILT_IN[name], random.Random(0)
        title = f"synthetic {make.__name__.split('_')[1]}s"
        return title, {"all": [replace(make(rng), id=f"synthetic-{i}") for i in range(count)]}
    path = home() / name if name in NAMED else Path(source).expanduser()
    if path.is_file():
        return path.name, {"all": read(path)}
    found, stems = layout_files(path), {"train": ["train"], "val": ["val", "valid", "validation"], "test": ["test"]}
    splits = {s: [f for f in found if f.stem.lower() in stems[s]] for s in stems}
    if splits["train"] and all(len(files) < 2 for files in splits.values()):
        return f"{path.resolve().name} (own splits)", {s: read(files[0]) for s, files in splits.items() if files}
    if name == "publaynet" and not splits["train"]:
        if not (path / "sample.pt").exists():
            download_sample(path / "sample.pt")
        return "the PubLayNet sample (not the full set)", {"all": read(path / "sample.pt")}
    if len(found) == 1:
        return f"{path.resolve().name} ({found[0].name})", {"all": read(found[0])}
    if path.is_dir() and found:
        raise Error(f"{path}: expected one layout file, or one each of train.*, val.* and test.*")
    if name in NAMED:
        how = f"Get it from {NAMED[name][1]}, then in a clone: python tools/prepare.py {name} DOWNLOAD"
        raise Error(f"no {name} in {path}. {how}")
    raise Error(f"{source}: no such layout file, folder or data set (names: {', '.join([*BUILT_IN, *NAMED])})")


def split(parts: dict[str, list[Layout]]) -> dict[str, list[Layout]]:
    """Cut the missing splits from the training part, 85 : 5 : 10, by a hash of each id.

    A layout therefore stays in its split when others are added, removed or reordered.
    """
    pool = parts.get("train") or parts["all"]
    own = {s: parts[s] for s in ("val", "test") if s in parts}
    if "test" not in own and own:  # where only a validation set is published, the field tests on it
        own = {"test": own["val"]}
    cut: dict[str, list[Layout]] = {"train": [], "val": [], "test": []}
    for a in pool:
        percent = zlib.crc32(a.id.encode("utf-8", "replace")) % 100
        name = "test" if percent < 10 else "val" if percent < 15 else "train"
        cut["train" if name in own or len(pool) < 20 else name].append(a)  # too few to spare any: train on all
    if not cut["train"]:
        raise Error("the layouts are split by their ids, and these ids leave none to train on: make them distinct")
    return cut | own


def check_units(layouts: Sequence[Layout], source: object) -> None:
    """Refuse the two usual mix-ups, which would otherwise train a wrong model without a word."""
    xywh, owner = flatten(layouts)
    if not len(xywh):
        return
    pages = np.array([(a.width, a.height) * 2 for a in layouts])[owner]
    if pages.min() > 4 and abs(xywh * pages).max() <= 1.5:
        raise Error(f"{source}: the coordinates look normalised to 0..1; multiply them by the page's width and height")
    fit_as_corners = ((xywh[:, 2:] >= xywh[:, :2]) & (xywh[:, 2:] <= 1.01)).all(1).mean() > 0.98
    if (
        layouts[0].lines is None
        and fit_as_corners
        and faults(xywh, False)["off the page"].sum() > max(1, len(xywh) / 10)
    ):
        raise Error(f"{source}: the boxes look like corners [x0, y0, x1, y1]; write them as [x, y, width, height]")


@dataclass
class Schema:
    """What a model must remember of its data. It travels in the checkpoint."""

    name: str
    labels: list[str]
    predicates: list[str]
    slots: int  # most elements in a layout
    lines: bool
    pages: list[list[float]]  # the least width and height, the commonest page, and the greatest


@dataclass
class Dataset:
    schema: Schema
    train: list[Layout]
    val: list[Layout]  # for the held-out loss, and for tuning
    test: list[Layout]  # for the final scores only
    raw: list[Layout]  # everything, as it was read
    report: str  # what was loaded and dropped


def fingerprint(layouts: Sequence[Layout]) -> str:
    words = json.dumps([(a.labels, a.relations) for a in layouts])
    return hashlib.sha256(flatten(layouts)[0].tobytes() + words.encode()).hexdigest()[:16]


def spellings(names: Iterator[str], notes: list[str]) -> list[str]:
    """The distinct names, commonest first. Names that differ only in case or spacing become one, with a note."""
    kept: dict[str, str] = {}
    for name, _ in sorted(Counter(names).items(), key=lambda item: (-item[1], item[0])):
        if kept.setdefault(fold(name), name) != name:
            notes.append(f"read {name!r} as {kept[fold(name)]!r}")
    return list(kept.values())


def load(source: str | Path, slots: int = 0, fewest: int = 1, min_area: float = 0.0, relations: int = 10**9) -> Dataset:
    """A name, a file or a folder, made ready for training: checked, split and cleaned, with every drop counted."""
    name, parts = fetch(str(source))
    everything = [a for part in parts.values() for a in part]
    lines = everything[0].lines is not None
    if any((a.lines is not None) != lines for a in everything):
        raise Error(f"{source}: some splits hold boxes and some hold lines")
    check_units(everything, source)
    parts, dropped = split(parts), Counter[str]()
    for part in parts.values():  # first the elements that cannot be learned from...
        xywh, owner = flatten(part)
        bad, causes = np.zeros(len(owner), bool), faults(xywh, lines)
        if min_area:
            causes[f"not over {min_area:.0%} of the page"] = xywh[:, 2] * xywh[:, 3] <= min_area
        for cause, mask in causes.items():
            dropped[f"elements that are {cause}"] += int((mask & ~bad).sum())
            bad |= mask
        starts = np.searchsorted(owner, np.arange(len(part) + 1))
        for i in np.unique(owner[bad]):
            part[i] = part[i].select(np.flatnonzero(~bad[starts[i] : starts[i + 1]]).tolist())
    # ...then the layouts that do not fit. Every layout is padded to the longest, so a freak may not set the length.
    counts = np.array([len(a) for part in parts.values() for a in part])
    usual = min(MAX_ELEMENTS, max(32, 2 * np.percentile(counts, 99)))
    limit = slots or NAMED.get(str(source).lower(), (0,))[0] or int(usual)
    dropped[f"layouts with more than {limit} elements"] = int((counts > limit).sum())
    dropped[f"layouts with fewer than {fewest} elements" if fewest > 1 else "empty layouts"] = (counts < fewest).sum()
    parts = {s: [a for a in part if fewest <= len(a) <= limit] for s, part in parts.items()}
    for part in parts.values():
        dropped[f"layouts with more than {relations} relations"] += sum(len(a.relations) > relations for a in part)
        part[:] = [a for a in part if len(a.relations) <= relations]
    notes = [f"dropped {count:,} {what}" for what, count in dropped.items() if count]
    if not parts["train"]:
        raise Error(f"{source}: nothing is left to train on: {'; '.join(notes)}")
    kept = [a for part in parts.values() for a in part]
    labels = spellings(itertools.chain.from_iterable(a.labels for a in kept), notes)
    if len(labels) > MAX_CLASSES:
        raise Error(f"{source}: {len(labels):,} classes; the limit is {MAX_CLASSES}")
    seen = Counter((a.width, a.height) for a in kept)
    pages = [np.min(list(seen), 0).tolist(), list(seen.most_common(1)[0][0]), np.max(list(seen), 0).tolist()]
    predicates = spellings((p for a in kept for _, p, _ in a.relations), notes)
    schema = Schema(name, labels, predicates, slots or max(map(len, kept)), lines, pages)
    sizes = ", ".join(f"{len(part):,} {s}" for s, part in parts.items())
    kind = "segments" if lines else f"boxes of {len(labels)} classes"
    head = [f"Loaded {name}: {len(everything):,} layouts", *notes, f"kept {sizes}; up to {schema.slots} {kind}"]
    return Dataset(schema, parts["train"], parts["val"], parts["test"], everything, "\n  ".join(head))


# ---- 5. Layouts as tensors -------------------------------------------------------------------------------------------
# B layouts become "rows" of shape (B, N, 7), one row for each of N slots:
#
#     x, y, w, h (fractions of the page) | page width, height (over the set's longest side) | class (0: an empty slot)
#
# A condition is the same array with NaN wherever the model is to choose.


def to_rows(layouts: Sequence[Layout], schema: Schema, closed: bool = True) -> Tensor:
    """If `closed`, the slots past a layout's last element are known to be empty; if not, they are unknown."""
    for a in layouts:
        if len(a) > schema.slots:
            raise Error(f"layout {a.id or 1} has {len(a)} elements; this model's limit is {schema.slots}")
        if len(a) and (a.lines is not None) != schema.lines:
            raise Error(f"this model was trained on {'line segments' if schema.lines else 'boxes'}")
    names = [name for a in layouts for name in a.labels]
    classes = {name: math.nan if name is None else 1 + find(name, schema.labels) for name in dict.fromkeys(names)}
    xywh, owner = flatten(layouts)
    slot = np.arange(len(owner)) - np.searchsorted(owner, owner)
    rows = np.full((len(layouts), schema.slots, 7), np.nan, np.float32)
    rows[..., 4:6] = np.array([(a.width, a.height) for a in layouts]).reshape(-1, 1, 2) / max(schema.pages[2])
    rows[..., 6] = 0 if closed else np.nan
    rows[owner, slot, :4], rows[owner, slot, 6] = xywh, [classes[name] for name in names]
    return torch.from_numpy(rows)


def order(rows: Tensor) -> Tensor:
    """(B, N, 1) indices that sort each layout by what is known of it: down the left column, then down the right.

    Where places are unknown, class and then size decide, and unknown rows keep their order. So the order in which
    a user lists elements tells the model nothing, and it never learns to lean on it.
    """
    x, y, w, h, _, _, label = rows.unbind(-1)
    column = (x > 0.4).float().where(~x.isnan(), 0.5)  # a right column starts near the middle; unknown goes between
    keys = torch.stack([w, h, label, x, y, column, (label == 0).float()]).nan_to_num(math.inf)
    index = torch.arange(rows.shape[1], device=rows.device).expand(x.shape)
    for key in keys:  # stable sorts, from the weakest key to the strongest
        index = index.gather(1, key.gather(1, index).argsort(dim=1, stable=True))
    return index[..., None]


def augment(rows: Tensor, strength: float, lines: bool, rng: torch.Generator) -> Tensor:
    """Vary each layout a little. What touched the border still does, and edges that lined up or met still do."""
    u, v, flip = 2 * torch.rand(3, len(rows), 1, 2, generator=rng, device=rows.device) - 1
    p = torch.stack([rows[..., :2], rows[..., :2] + rows[..., 2:4]])  # (2, B, N, 2) both corners, or both ends
    if lines:  # a drawing fills its frame, so bend it within; and a room in a mirror is still a room
        p = p + strength * p * (1 - p) * (u + v * (2 * p - 1))
        p[..., 0] = torch.where((flip[..., 0] < 0) & (strength > 0), 1 - p[..., 0], p[..., 0])
    else:  # a page has margins: move each, and stretch all that lies between
        low, high = p[0].nan_to_num(1).amin(1, keepdim=True), p[1].nan_to_num(0).amax(1, keepdim=True)
        reach, share = strength / 4 * (high - low), (p - low) / (high - low + 1e-9)
        p = p + (1 - share) * u * reach.minimum(low) + share * v * reach.minimum(1 - high)
    return torch.cat([p[0], p[1] - p[0], rows[..., 4:]], -1)


def orient(rows: Tensor) -> Tensor:
    """A segment is the same from either end: start from the upper left one. (Boxes already do.)"""
    start, size = rows[..., :2], rows[..., 2:4]
    back = size.sum(-1, keepdim=True) < 0
    return torch.cat([torch.where(back, start + size, start), torch.where(back, -size, size), rows[..., 4:]], -1)


def hide(rows: Tensor, share: float, rng: torch.Generator) -> Tensor:
    """Make training conditions. A `share` of the layouts keep something, by one of four tasks; the rest is NaN."""
    u, chance, coin = torch.rand(3, len(rows), 1, 1, generator=rng, device=rows.device)  # one each for a layout
    each = torch.rand(rows.shape, generator=rng, device=rows.device) < chance  # (B, N, 7) a random set of entries
    column, filled = torch.arange(7, device=rows.device), rows[..., 6:] > 0
    labels, sizes, page = column == 6, (column == 2) | (column == 3), (column == 4) | (column == 5)
    tasks = [  # how much of the share each task takes, counted up; and what it keeps
        (0.45, labels | sizes),
        (0.75, labels),  # every label, and so the number of elements
        (0.9, filled & each[..., :1]),  # some whole elements
        (1.0, torch.where(filled, each, coin < 0.5)),  # any mix of entries, and perhaps which slots are empty
    ]
    known = torch.zeros_like(each)
    for end, kept in reversed(tasks):
        known = torch.where(u < end * share, kept, known)
    with_page = (u < share) & ((coin * 10).frac() < 0.75)  # the coin's later digits are another coin
    return rows.where(torch.where(page, with_page, known), math.nan)


def keep(layouts: Sequence[Layout], what: str) -> list[Layout]:
    """Turn layouts into requests that keep their "labels", their labels and "sizes", or their whole "boxes"."""
    mask = {"labels": [np.nan] * 4, "sizes": [np.nan, np.nan, 1, 1], "boxes": [1] * 4}[what]
    return [a if a.lines is not None else replace(a, boxes=a.boxes * mask) for a in layouts]


def conditions(
    requests: int | Sequence[Layout], schema: Schema, complete: bool, trained: bool
) -> tuple[list[Layout], Tensor]:
    """Check what a model is asked for, and return it as layouts and as rows. A number asks for free samples."""
    asked = [Layout([])] * requests if isinstance(requests, int) else list(requests)
    if not asked:
        raise Error("ask for at least one layout")
    if not trained and any(map(len, asked)):
        raise Error("this model was trained with --conditions 0, so it cannot be given elements")
    for i, a in enumerate(asked):
        if len(a.shapes) != len(a):
            raise Error(f"request {i + 1} has {len(a.shapes)} boxes but {len(a)} labels")
        if math.isnan(a.width + a.height) and not np.isnan(a.shapes).all():  # pixels need a page: take the usual one
            width, height = page_of(a, schema)
            asked[i] = replace(a, width=width, height=height)
    rows = orient(to_rows(asked, schema, closed=not complete and not isinstance(requests, int)))
    pages = np.array([(a.width, a.height) for a in asked])
    # A page unlike any in training (a 300 dpi scan, say) would only confuse: boxes are fractions, so leave it unsaid.
    rows[torch.from_numpy(((pages < schema.pages[0]) | (pages > schema.pages[2])).any(1)), :, 4:6] = math.nan
    return asked, rows


def rounded(lengths: np.ndarray, page: np.ndarray) -> np.ndarray:
    """To six digits of the page's longer side, whatever its unit."""
    scale = 10.0 ** (5 - np.trunc(np.log10(page.max(-1, keepdims=True))))
    return (lengths * scale).round() / scale


def from_rows(rows: Tensor, schema: Schema, requests: Sequence[Layout] = ()) -> list[Layout]:
    """Back to pixels. A request's elements lead its rows; whatever it gave comes back exactly, in its order."""
    array, requests = rows.cpu().double().numpy(), requests or [Layout([])] * len(rows)
    pages = (array[..., 4:6].mean(1) * max(schema.pages[2])).clip(schema.pages[0], schema.pages[2])
    pages = pages.round() if min(schema.pages[0]) >= 50 else pages
    asked = np.array([(a.width, a.height) for a in requests], float)
    page = np.where(np.isnan(asked), pages, asked)[:, None]  # (B, 1, 2)
    listed = np.arange(array.shape[1]) < np.array([len(a) for a in requests])[:, None]  # (B, N)
    given = np.full((*listed.shape, 4), np.nan)
    given[listed] = np.concatenate([a.shapes for a in requests])
    start, size = array[..., :2] * page, array[..., 2:4] * page
    if schema.lines:
        shapes = np.dstack([start.clip(0, page), (start + size).clip(0, page)])
    else:  # a box stays on its page: one of a given size moves, any other is trimmed
        start = rounded(np.fmin(start, page - np.fmax(given[..., 2:], page / 500)).clip(0), page)
        start = np.where(np.isnan(given[..., :2]), start, given[..., :2])
        shapes = np.dstack([start, np.minimum(size, page - start).clip(page / 500)])
    shapes = np.where(np.isnan(given), rounded(shapes, page), given)
    kept, whole = (array[..., 6] > 0) | listed, ~np.isnan(given).any(-1)
    faulty = np.any(list(faults(array[..., :4].reshape(-1, 4), schema.lines).values()), 0).reshape(kept.shape)
    mended, layouts = (faulty & kept & ~whole).sum(1).tolist(), []
    for i, (ask, slots, (width, height)) in enumerate(zip(requests, kept, page[:, 0].tolist(), strict=True)):
        classes = array[i, slots, 6].tolist()
        labels = [name or schema.labels[int(c) - 1] for name, c in itertools.zip_longest(ask.labels, classes)]
        rest: Any = {"lines" if schema.lines else "boxes": shapes[i, slots], "given": whole[i, slots].tolist()}
        layouts.append(Layout(labels, width=width, height=height, id=ask.id or str(i + 1), mended=mended[i], **rest))
    return layouts


def vocabulary(schema: Schema) -> tuple[list[str], int]:
    """The words of scene graphs, and the index of the first that is a predicate."""
    return ["[PAD]", "[MASK]", *schema.labels, *(schema.predicates or RELATIONS)], 2 + len(schema.labels)


def graph_arrays(layouts: Sequence[Layout], schema: Schema, sentences: int, with_boxes: bool) -> list[np.ndarray]:
    """Scene graphs, padded with zeros: (B, N) words; (B, T, 3) subject, word, object; (B, N, 4) centres and sizes."""
    words, first = vocabulary(schema)

    def numbers(names: list[str], start: int, known: list[str], what: str) -> list[int]:
        table = {name: 1 if fold(name) == "[mask]" else start + find(name, known, what) for name in sorted(set(names))}
        return [table[name] for name in names]

    for a in layouts:
        if not 0 < len(a) <= schema.slots or len(a.relations) > sentences:
            raise Error(
                f"graph {a.id or 1} has {len(a)} objects and {len(a.relations)} relations; this model takes "
                f"1 to {schema.slots} objects and up to {sentences} relations"
            )
    counts = np.array([(len(a), len(a.relations)) for a in layouts]).T
    stated = [triple for a in layouts for triple in a.relations]
    has_object, has_triple = (np.arange(max(1, n.max())) < n[:, None] for n in counts)
    labels, triples = np.zeros(has_object.shape, np.int64), np.zeros((*has_triple.shape, 3), np.int64)
    labels[has_object] = numbers([name for a in layouts for name in a.labels], 2, words[2:first], "object")
    predicates = numbers([p for _, p, _ in stated], first, words[first:], "relation")
    triples[has_triple] = np.array([(s, p, o) for (s, _, o), p in zip(stated, predicates, strict=True)]).reshape(-1, 3)
    boxes = np.zeros((*has_object.shape, 4), np.float32)
    if with_boxes:
        boxes[has_object] = flatten(layouts)[0]
        boxes[..., :2] += boxes[..., 2:] / 2
    return [labels, triples, boxes]


def page_of(a: Layout, schema: Schema) -> np.ndarray:
    """A request's width and height; where it gives none, those of the usual page."""
    return np.where(np.isnan([a.width, a.height]), schema.pages[1], [a.width, a.height])


def place(graph: Layout, xywh: np.ndarray, schema: Schema, number: int) -> Layout:
    """Give a scene graph these boxes, which are in fractions of its own page or, if it has none, of the usual one."""
    page = page_of(graph, schema)
    start = rounded(xywh[: len(graph), :2].clip(0) * page, page)
    boxes = np.hstack([start, rounded(np.minimum(xywh[: len(graph), 2:] * page, page - start), page)])
    return Layout(graph.labels, boxes, page[0].item(), page[1].item(), graph.id or str(number), graph.relations)


# ---- 6. Pictures -----------------------------------------------------------------------------------------------------


@contextmanager
def figure(path: str | Path | None, width: float, height: float) -> Iterator["Figure"]:
    """A figure that needs no display and leaves pyplot alone; it is saved on the way out. Sizes are in inches."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.font_manager import fontManager

    wide = {f.name for f in fontManager.ttflist} & {"Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei"}
    style: Any = {"text.parse_math": False, "font.family": ["DejaVu Sans", *sorted(wide)], "font.size": 9}
    with matplotlib.rc_context(style), warnings.catch_warnings():  # no maths: a "$" in a label is a "$"
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        fig = Figure((width, height), dpi=100)
        yield fig
        if path:
            buffer = io.BytesIO()
            fig.savefig(buffer, format="png")
            write_bytes(path, buffer.getvalue())


def draw(
    layouts: Sequence[Layout] | dict[str, Sequence[Layout]],
    path: str | Path | None = None,
    labels: Sequence[str] = (),
    columns: int | Sequence[int] = 4,
    captions: Sequence[str] = (),
    beside: Sequence[str] = (),
    named: bool = False,
) -> "Figure":
    """Draw a grid of layouts, or several titled grids side by side, each page at its own aspect ratio.

    `labels` fixes the classes' colours, `captions` go under the pages, `beside` to the left of the rows, and
    `named` writes each box's label on it.
    """
    from matplotlib import colormaps
    from matplotlib.collections import LineCollection, PolyCollection
    from matplotlib.patches import Patch

    grids = {title: g for title, g in (layouts if isinstance(layouts, dict) else {"": layouts}).items() if g}
    pages = [a for grid in grids.values() for a in grid]
    used = {fold(name): name for a in pages if a.lines is None for name in a.labels}
    palette = [colormaps[m](i) for m, i in [*(("tab10", i) for i in range(10)), *(("tab20b", i) for i in range(20))]]
    colours = dict(zip(dict.fromkeys([*map(fold, labels), *sorted(used)]), itertools.cycle(palette)))
    counts = np.array([len(grid) for grid in grids.values()])
    wide = np.minimum(columns, counts)  # columns in each grid
    cell = np.max([np.array([a.width, a.height]) / max(a.width, a.height) for a in pages], 0).clip(0.6)
    pitch, left = cell + (0.08, 0.3 if captions else 0.08), 1.3 if beside else 0.05
    starts = left + np.cumsum([0, *(wide * pitch[0] + 0.2)])
    size = np.array([starts[-1] - 0.2, np.ceil(counts / wide).max() * pitch[1]])
    keys = [key for key in colours if key in used and not named][:30]
    inch, per_row = 2.1 if named else 1.6, max(1, int(size[0] * 1.3))
    size = np.maximum(size + (0, 0.25 + 0.15 * math.ceil((len(keys) + 1) / per_row)), (2, 0))
    with figure(path, *(size * inch)) as fig:
        ax = fig.add_axes((0, 0, 1, 1), xlim=(0, size[0]), ylim=(size[1] - 0.2, -0.2))  # one axes for all: far faster
        ax.set_axis_off()
        corners, caption = np.array([[0, 1], [2, 1], [2, 3], [0, 3]]), iter(captions)
        for g, (title, grid) in enumerate(grids.items()):
            title = title.encode(errors="surrogateescape").decode(errors="replace")  # a file's name is any bytes
            ax.text(starts[g], -0.06, title, size=11, weight="bold")
            for i, a in enumerate(grid):
                origin = pitch * (i % wide[g], i // wide[g]) + (starts[g], 0)
                scale = min(cell / (a.width, a.height))
                frame = origin + np.array([0, 0, a.width, a.height])[corners] * scale
                ax.add_collection(PolyCollection([frame], facecolors="none", edgecolors="0.6", linewidths=0.7))
                under = textwrap.fill(next(caption, ""), int(cell[0] * inch * 16), max_lines=3)
                ax.text(origin[0], frame[2, 1] + 0.02, under, size=7, va="top")
                given = np.array(a.given or [False] * len(a), bool)
                if a.lines is not None:
                    ends, ink = origin + a.lines.reshape(-1, 2, 2) * scale, np.where(given, "C3", "C0").tolist()
                    ax.add_collection(LineCollection(list(ends), colors=ink, linewidths=0.9))
                    continue
                polygons = origin + np.hstack([a.boxes[:, :2], a.boxes[:, :2] + a.boxes[:, 2:]])[:, corners] * scale
                edge = [colours[fold(name)] for name in a.labels]
                face = [(*c[:3], 0.18 if named else 0.35) for c in edge]
                ax.add_collection(PolyCollection(list(polygons), facecolors=face, edgecolors=edge, linewidths=0.9))
                ax.add_collection(PolyCollection(list(polygons[given]), facecolors="none", edgecolors="k", hatch="///"))
                for name, (x, y), c in zip(numbered(a.labels), polygons[:, 0], edge, strict=True) if named else ():
                    ax.text(x + 0.01, y + 0.01, name, size=7, va="top", color="w", bbox={"fc": c, "lw": 0, "pad": 0.6})
        for i, text in enumerate(beside):
            wrapped = [line for part in text.split("\n") for line in textwrap.wrap(part, int(inch * 16))]
            ax.text(0.04, i * pitch[1] + cell[1] / 2, "\n".join(wrapped[:12]), size=8, va="center")
        legend = [(Patch(color=colours[key], alpha=0.6), used[key][:20]) for key in keys]
        legend += [(Patch(fc="w", ec="k", hatch="///"), "given")] * any(any(a.given) for a in pages if a.lines is None)
        if legend:
            fig.legend(*zip(*legend, strict=True), loc="lower center", ncols=per_row, frameon=False)
    return fig


def draw_trajectory(noisy: list[Layout], guesses: list[Layout], path: Path, labels: Sequence[str]) -> None:
    """Figure 3 of the Dolfin paper: one sample on its way from noise to a layout."""
    steps = np.unique(np.linspace(0, len(noisy) - 1, 8).round().astype(int))
    frames, captions = [row[i] for row in (noisy, guesses) for i in steps], [f"after step {i + 1}" for i in steps]
    draw(frames, path, labels, len(steps), captions, beside=["The noisy layout", "The model's guess at the end"])


def render(layout: Layout, labels: Sequence[str] = (), side: int = 512) -> np.ndarray:
    """One layout as (height, width, 3) bytes: segments white on black, as ControlNet takes them, or boxes on white."""
    from matplotlib import colormaps
    from matplotlib.backends.backend_agg import RendererAgg
    from matplotlib.path import Path as Outline
    from matplotlib.transforms import Affine2D

    scale = side / max(layout.width, layout.height)
    w, h = (max(8, round(length * scale / 8) * 8) for length in (layout.width, layout.height))  # image models want 8s
    canvas, to_pixels = RendererAgg(w, h, 72), Affine2D().scale(w / layout.width, -h / layout.height).translate(0, h)
    pen: Any = canvas.new_gc()
    pen.set_foreground("w")
    pen.set_linewidth(1.5)
    np.asarray(canvas.buffer_rgba())[:] = (255,) * 4 if layout.lines is None else (0, 0, 0, 255)
    if layout.lines is not None:
        for ends in layout.lines.reshape(-1, 2, 2):
            canvas.draw_path(pen, Outline(ends), to_pixels)
    else:  # the largest first, so that none is hidden
        for i in np.argsort(-layout.boxes[:, 2] * layout.boxes[:, 3], kind="stable"):
            place = Affine2D().scale(*layout.boxes[i, 2:]).translate(*layout.boxes[i, :2]) + to_pixels
            colour = colormaps["turbo"]((find(layout.labels[i], labels) + 0.5) / len(labels))
            canvas.draw_path(pen, Outline.unit_rectangle(), place, colour)
    return np.array(canvas.buffer_rgba())[..., :3]


def write_samples(out: Path, samples: list[Layout], schema: Schema, pictures: bool = True, **how: Any) -> None:
    """samples.jsonl, samples.png (beside `real` layouts, if any), and for segments an image of each for ControlNet."""
    write(out / "samples.jsonl", samples)
    if pictures:
        grids = {f"Generated, from {schema.name}": samples[:12], "Training data": how.pop("real", [])[:12]}
        draw(grids, out / "samples.png", schema.labels, **how)
    if pictures and schema.lines:
        from matplotlib.image import imsave

        (out / "controlnet").mkdir(exist_ok=True)
        for i, layout in enumerate(samples, 1):
            imsave(out / "controlnet" / f"{i:05}.png", render(layout))
    print(f"Wrote {len(samples):,} layouts to {out / 'samples.jsonl'}" + ", and samples.png" * pictures)


# ---- 7. Runs: the command line, checkpoints and progress, which are the same for every model -------------------------

FORMAT = 1  # of checkpoints
CPU_BFLOAT16 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu.get_capabilities()["avx512_bf16"]


def setting(default: Any, help: str, *allowed: Any) -> Any:
    """A field of a model's Config, and so a flag. `allowed` is the lowest and highest number, or the choices."""
    return field(default=default, metadata={"help": help, "allowed": allowed})


def check_settings(cfg: Any) -> None:
    for f in fields(cfg):
        value, allowed, flag = getattr(cfg, f.name), f.metadata["allowed"], "--" + f.name.replace("_", "-")
        if isinstance(f.default, str) and allowed and value not in allowed:
            raise Error(f"{flag} must be one of {', '.join(allowed)}, not {value!r}")
        if not isinstance(f.default, str) and allowed and not allowed[0] <= value <= allowed[1]:
            raise Error(f"{flag} must be from {allowed[0]:,} to {allowed[1]:,}, not {value}")
    if cfg.width % cfg.heads:
        raise Error(f"--width ({cfg.width}) must be a multiple of --heads ({cfg.heads})")
    if cfg.steps and cfg.minutes:
        raise Error("give --steps or --minutes, not both")


def between(low: float, high: float) -> Callable[[str], Any]:
    """An argparse type: a number in a range, whole if the bounds are."""

    def number(text: str) -> Any:
        if not low <= type(low)(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low:,} to {high:,}")
        return type(low)(text)

    return number


def arguments(doc: str | None, config: type, sampling: list[str], graphs: bool = False) -> argparse.Namespace:
    """Parse a model's command line. Training has a flag for each field of Config; `sample` for those in `sampling`."""
    command = "sample" if sys.argv[1:2] == ["sample"] else "train"
    parser = argparse.ArgumentParser(
        usage="%(prog)s [sample] [options]", description=doc, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    if command == "train":
        add("--dataset", help=f"a file, a folder, or one of: {', '.join([*BUILT_IN, *NAMED])}")
        add("--preset", choices=["fast", "paper"], help="paper: the paper's own settings (default: fast)")
        add("--resume", action="store_true", help="continue the run in --out, or else the latest on this --dataset")
        add("--compile", action="store_true", help="torch.compile the network: for long runs on a GPU")
    else:
        add("--checkpoint", type=Path, help="a run's model.pt (default: the pretrained weights)")
        add("-n", type=between(1, 1_000_000), help="how many layouts")
        add("--seed", type=between(0, 2**31), default=0, help="another seed gives other layouts")
        add("--given", type=Path, help="a layout file: one result for each of its layouts, in its order")
        if graphs:
            add("--graph", help='a scene graph, like "person left of dog; umbrella above person"')
        else:
            add("--keep", choices=["labels", "sizes", "boxes"], help="what to keep of --given; boxes: add the rest")
            add("--labels", help='the elements to place, like "title,text,text,figure"')
        add("--no-pictures", dest="pictures", action="store_false", help="write samples.jsonl only")
    add("--out", type=Path, help="folder for the results (default: a new one under runs/)")
    add("--device", help="cpu, cuda or mps (default: the fastest at hand)")
    for f in fields(config):
        kind: Any = {"action": argparse.BooleanOptionalAction} if type(f.default) is bool else {"type": type(f.default)}
        if command == "train" or f.name in sampling:
            default = f.default if command == "train" else "the checkpoint's"
            add("--" + f.name.replace("_", "-"), help=f"{f.metadata['help']} (default: {default})", **kind)
    args, unknown = parser.parse_known_args(sys.argv[1 + (command == "sample") :], argparse.Namespace(command=command))
    if unknown:
        hint = " (to sample, the first word must be `sample`)" * (command == "train")
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    args.sampling = {name: getattr(args, name) for name in sampling if getattr(args, name) is not None}
    return args


def start_sampling(name: str, args: argparse.Namespace, schema: Schema) -> Path:
    """Say which weights are used, and return the folder for the samples."""
    out = out_folder(args.out, f"{name}-sample", args.given)
    if (out / "model.pt").exists() and (out / "loss.png").exists():
        raise Error(f"{out} holds a run, whose samples would be replaced: choose another --out")
    print(f"Sampling from {args.checkpoint or 'the pretrained weights'}, trained on {schema.name}")
    return out


def sample_command(name: str, args: argparse.Namespace, schema: Schema, generate: Callable[..., list[Layout]]) -> None:
    """`sample` for the Dolfin models: read the request, call `generate`, write and draw the results."""
    if bool(args.given) != bool(args.keep) or (args.given and (args.n or args.labels is not None)):
        raise Error("--given FILE goes with --keep labels|sizes|boxes, and without -n or --labels")
    labels = [label.strip() for label in (args.labels or "").split(",") if label.strip()]
    if args.labels is not None and not labels:
        raise Error('--labels is empty; write it like "title,text,text,figure"')
    out, requests = start_sampling(name, args, schema), [Layout(labels)] * (args.n or 12)
    if args.given:
        layouts = read(args.given, geometry=args.keep != "labels")
        if args.keep != "labels":
            check_units(layouts, args.given)
        requests = keep(layouts, args.keep)
    samples = generate(
        requests, complete=args.keep == "boxes" or not (labels or args.given), seed=args.seed, **args.sampling
    )
    counts = (", ".join(f"{n} {label}" for label, n in Counter(a.labels).items()) for a in requests[:12])
    captions = [f"given {text}" + ", with sizes" * (args.keep == "sizes") for text in counts if labels or args.given]
    write_samples(out, samples, schema, args.pictures, captions=captions)


def graph_command(args: argparse.Namespace, schema: Schema, fill_in: Any, generate: Any) -> list[Layout]:
    """`sample` for scene graphs: read them, `fill_in` any [MASK], call `generate`, write and draw the results."""
    if (args.graph is None) == (args.given is None) or (args.given and args.n):
        raise Error('give either --graph "person left of dog" (with -n, if you like) or --given FILE')
    out = start_sampling("ltnet", args, schema)
    if args.given:
        graphs = read(args.given, geometry=False)
    else:
        graph, notes = fill_in(parse_graph(args.graph, schema))
        print(*notes, sep="\n", end="\n" * bool(notes))
        graphs = [graph] * (args.n or 4)
    samples = generate(graphs, args.seed, **args.sampling)
    texts, columns = ([describe(a) for a in samples[:12]], 1) if args.given else ([describe(graph)], 4)
    write_samples(out, samples, schema, args.pictures, columns=columns, beside=texts, named=True)
    return samples


def run_command(command: Callable[[], None]) -> None:
    """Run a command so that what the user can mend ends as one line and an exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # print any label on any console, and at once even into a pipe
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        command()
    except (Error, OSError, torch.OutOfMemoryError) as e:
        sys.exit(f"error: {e}")
    except KeyboardInterrupt as e:
        print(str(e) or "Stopped.", file=sys.stderr)
        sys.exit(130)


def pick_device(name: str | None = None) -> torch.device:
    cuda = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    have = ["cuda"] * bool(cuda) + cuda + ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    if name and name not in have:
        raise Error(f"--device {name} is not available; this machine has: {', '.join(have)}")
    name = name or have[0]
    return torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)


def fast_bfloat16(device: torch.device) -> bool:
    """Does this device multiply bfloat16 in hardware? Where it is emulated, it is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and CPU_BFLOAT16


def out_folder(out: Path | None, name: str, source: str | Path | None = None, latest: bool = False) -> Path:
    """`out`, or else the first unused of runs/NAME, runs/NAME-2, ... (with `latest`, the last used one)."""
    if out and source and Path(source).resolve() in [out.resolve() / f"{f}.jsonl" for f in ("samples", "layouts")]:
        raise Error(f"the results could replace {source}: choose another --out")
    if out and out.is_file():
        raise Error(f"--out needs a folder, and {out} is a file")
    if out:
        return out
    used = (re.fullmatch(rf"{re.escape(name)}(?:-(\d+))?", f.name) for f in Path("runs").glob("*"))
    number = max((int(match[1] or 1) for match in used if match), default=0) + (not latest)
    return Path("runs", name if number < 2 else f"{name}-{number}")


def read_checkpoint(path: str | Path | None, model: str | None) -> dict[str, Any]:
    """A model's checkpoint: a run's model.pt or its folder, or with no path, the pretrained weights."""
    hint = "" if path else "; give --checkpoint, or copy pretrained/ from the repository"
    path = Path(path or Path(__file__).with_name("pretrained") / f"{model}.pt")
    path = path / "model.pt" if path.is_dir() else path
    if not path.is_file():
        raise Error(f"{path}: no such checkpoint{hint}")
    saved = load_tensors(path)
    if not isinstance(saved, dict) or not {"format", "model", "config", "schema", "weights"} <= saved.keys():
        raise Error(f"{path} is not a checkpoint of this project")
    if saved["format"] != FORMAT:
        raise Error(f"{path} has format {saved['format']}, and this version reads format {FORMAT}: update it")
    if model and saved["model"] != model:
        raise Error(f"{path} was written by {saved['model']}.py, not {model}.py")
    return saved


def load_model(path: str | Path | None, name: str, network: Any, config: Any, device: str | None) -> Any:
    """Rebuild a network from its checkpoint alone."""
    saved = read_checkpoint(path, name)
    try:
        with torch.random.fork_rng(devices=[]):  # the throwaway initial weights leave the caller's seed alone
            model = network(config(**saved["config"]), Schema(**saved["schema"]))
        model.load_state_dict(saved["weights"])
    except (TypeError, RuntimeError):
        raise Error(f"{path or 'pretrained/'} does not fit the network in {name}.py: was the code edited?") from None
    # Linux's allocator hands back, and faults in again, any block larger than it has yet seen freed. So free a large
    # one: sampling on a CPU is then about 1.5 times as fast.
    torch.empty(30_000_000, dtype=torch.uint8)
    return model.to(pick_device(device)).eval().requires_grad_(False)


class Run:
    """The bookkeeping of one training run: its settings, folder and clock; reports, checkpoints and Ctrl-C.

    Under torchrun every process has one, and only the first prints and writes.
    """

    TAKEN = "{} already holds a run: continue it with --resume, or choose another --out"

    def __init__(
        self, model: str, config: Any, paper: dict[str, Any], args: Any, dataset: str, usual: Any = ()
    ) -> None:
        """Settings come from the flags, else `paper` under that preset, else what is `usual` for the data set."""
        self.model, self.device, self.compile = model, pick_device(args.device), args.compile
        self.source = args.dataset or dataset
        self.folder = partial(out_folder, args.out, f"{model}-{Path(self.source).stem.lower().replace('-', '_')}")
        self.out = self.folder(latest=args.resume)
        self.saved = read_checkpoint(self.out / "model.pt", model) if args.resume else {}
        asked = {f.name: getattr(args, f.name) for f in fields(config) if getattr(args, f.name) is not None}
        asked = (paper if args.preset == "paper" else {}) | asked
        if self.saved:
            if "training" not in self.saved:
                raise Error(f"{self.out / 'model.pt'} holds weights only: it can be sampled, but not resumed")
            for key, value in asked.items():
                if value != (was := self.saved["config"][key]):
                    raise Error(f"that run has --{key.replace('_', '-')} {was}, not {value}; resume it as it was begun")
            asked, self.source = self.saved["config"], args.dataset or self.saved["training"]["source"]
        self.cfg = config(**dict(usual) | asked)
        out_folder(self.out, model, self.source)
        self.rank, self.world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if args.out and not self.saved and self.world == 1 and (self.out / "model.pt").exists():
            raise Error(self.TAKEN.format(self.out))  # `claim` decides, but large data need not be read first
        if self.world > 1:
            dist.init_process_group("cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo")
        self.step, self.seconds, self.history = 0, 0.0, list[list[float]]()  # history: step, loss, held-out loss
        self.losses: list[Tensor] = []  # since the last report; they stay on the device, so no step waits for it
        self.rng, self.agreed = torch.Generator(self.device), torch.zeros(2, dtype=torch.float64)
        torch.manual_seed(self.cfg.seed)

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)

    def start(self, dataset: Dataset, **parts: Any) -> None:
        """Name what a checkpoint holds, and restore it if resuming.

        `network` is the one being trained, and `weights` the one that is sampled from.
        """
        self.schema, self.parts, self.data = dataset.schema, parts, fingerprint(dataset.train)
        self.has_val = bool(dataset.val)
        if self.saved:
            state = self.saved["training"]
            same = asdict(self.schema) | {"name": ""} == self.saved["schema"] | {"name": ""}
            if state["data"] != self.data or not same:
                raise Error(f"{self.source} is not the data that the run in {self.out} was trained on")
            for name, part in parts.items():
                part.load_state_dict(self.saved[name] if name == "weights" else state[name])
            self.step, self.seconds, self.history = state["step"], state["seconds"], state["history"]
        elif self.rank == 0:
            self.claim()
        size = sum(p.numel() for p in parts["network"].parameters()) / 1e6
        where = f"{self.device}{', bfloat16' * fast_bfloat16(self.device)}{f' x {self.world}' * (self.world > 1)}"
        self.say(f"{dataset.report}\nTraining {size:.2f} M parameters on {where}, from step {self.step}, in {self.out}")

    def claim(self) -> None:
        """Take the folder by creating model.pt, which only one of several runs that start together can do."""
        self.out.mkdir(parents=True, exist_ok=True)
        try:
            (self.out / "model.pt").touch(exist_ok=False)
        except FileExistsError:
            if self.out == (free := self.folder()):
                raise Error(self.TAKEN.format(self.out)) from None
            self.out = free
            return self.claim()
        try:
            self.save()  # a disk that is too full shows now, before any work is done
        except BaseException:
            (self.out / "model.pt").unlink()
            raise

    def save(self) -> None:
        state = {name: part.state_dict() for name, part in self.parts.items()}
        source = self.source if self.source.lower() in [*BUILT_IN, *NAMED] else str(Path(self.source).absolute())
        state |= {"step": self.step, "seconds": self.seconds, "history": self.history, "data": self.data}
        head = {"format": FORMAT, "model": self.model, "config": asdict(self.cfg), "schema": asdict(self.schema)}
        weights = state.pop("weights")
        save_tensors(self.out / "model.pt", head | {"weights": weights, "training": state | {"source": source}})

    def done(self) -> float:
        return self.seconds / (60 * self.cfg.minutes) if self.cfg.minutes else self.step / self.cfg.steps

    def steps(self, held_out: Callable[[], float], preview: Callable[[], list[Layout]]) -> Iterator[float]:
        """Yield the share of the run that is done, once a step; in between, report, draw and save when it is time."""
        stop: list[int] = []  # Ctrl-C only leaves a note: the step under way ends first, so that the state is whole
        signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        handlers = {s: signal.signal(s, lambda number, _: stop.append(number)) for s in signals}
        origin, due = time.monotonic() - self.seconds, self.seconds + 2
        try:
            while self.done() < 1 and not stop:
                # A step's random numbers depend on its number alone, so a resumed run draws the same ones.
                self.rng.manual_seed(zlib.crc32(f"{self.cfg.seed} {self.rank}".encode()) + self.step)
                yield self.done()
                self.step, self.seconds = self.step + 1, time.monotonic() - origin
                halt = bool(stop)
                if self.world > 1:  # agree on the clock, and on stopping
                    dist.all_reduce(self.agreed.copy_(torch.tensor([self.seconds, halt])), dist.ReduceOp.MAX)
                    self.seconds, halt = self.agreed[0].item(), bool(self.agreed[1])
                if halt or self.seconds >= due or self.done() >= 1:
                    self.report(held_out, preview)
                    due = self.seconds + max(20, 10 * (time.monotonic() - origin - self.seconds) * (self.world == 1))
                if halt:
                    break
            if self.world > 1:
                dist.barrier()  # leave together: a process that exits with messages in flight can abort the rest
            if self.done() < 1:
                raise KeyboardInterrupt(f"Saved at step {self.step:,}. To continue, add: --resume --out {self.out}")
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            if self.world > 1:
                dist.destroy_process_group()

    def report(self, held_out: Callable[[], float], preview: Callable[[], list[Layout]]) -> None:
        loss, self.losses = torch.stack(self.losses).mean().item(), []
        if not math.isfinite(loss + sum(p.detach().square().sum() for p in self.parts["network"].parameters())):
            raise Error(
                f"the loss became NaN or infinite by step {self.step:,}. {self.out / 'model.pt'} is the last good "
                "checkpoint; a new run with a lower --lr usually mends this"
            )
        if self.rank:
            return
        self.history.append([self.step, loss, held_out() if self.has_val else math.nan])
        left = max(0, round(self.seconds / self.done() - self.seconds))
        held, speed = f"{self.history[-1][2]:.4f}".replace("nan", "n/a"), self.step * self.cfg.batch / self.seconds
        self.say(
            f"step {self.step:6,}  {min(self.done(), 1):4.0%}  loss {loss:.4f}  held-out {held}  "
            f"{speed * self.world:6,.0f} layouts/s  {left // 60}:{left % 60:02} left"
        )
        self.save()
        draw({f"Step {self.step:,}, from {self.schema.name}": preview()}, self.out / "samples.png", self.schema.labels)
        with figure(self.out / "loss.png", 6, 3.6) as fig:
            ax, (step, *curves) = fig.add_axes((0.13, 0.14, 0.84, 0.82)), np.array(self.history).T
            ax.plot(step, np.transpose(curves), ".-", label=["training", "held-out (averaged weights)"])
            ax.set(xlabel="step", ylabel="loss")
            ax.legend()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", help=f"a file, a folder, or one of: {', '.join([*BUILT_IN, *NAMED])}")
    parser.add_argument("--out", type=Path, help="folder for the results (default: a new one under runs/)")
    args = parser.parse_args()
    out = out_folder(args.out, f"data-{Path(args.dataset).stem.lower()}", args.dataset)
    dataset = load(args.dataset)
    name, layouts = dataset.schema.name, dataset.raw
    counts = Counter(fold(label) for a in layouts for label in a.labels)
    print(dataset.report)
    print(textwrap.fill("Classes: " + ", ".join(f"{c} {counts[fold(c)]:,}" for c in dataset.schema.labels), 100))
    write(out / "layouts.jsonl", layouts)
    draw({name: layouts[:24]}, out / "layouts.png", dataset.schema.labels, columns=8)
    print(f"Wrote all {len(layouts):,} layouts, as they were read, to {out / 'layouts.jsonl'}, and layouts.png")


if __name__ == "__main__":
    run_command(main)
