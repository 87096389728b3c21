"""Layouts in and out: all that the models share, and nothing that is a model.

    python data.py publaynet        counts, what was dropped and why, a picture, layouts.jsonl and the splits
    python data.py my.jsonl         the same for a file or a folder of your own

A layout's way to a model, and back:

    file --read--> Layout --load--> Dataset --to_rows--> tensor ... tensor --from_rows--> Layout --write, draw--> file

Sections: 1 the record, 2 files, 3 built-in sets, 4 data sets, 5 rows, 6 requests, 7 pictures, 8 errands.
To follow a model, you need only `Layout` and section 5. Nothing here calls a model.
Shapes: B layouts, n elements in one of them, E elements in all of them together.
"""

import argparse
import codecs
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
import statistics
import sys
import textwrap
import threading
import time
import unicodedata
import uuid
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:  # matplotlib is slow to import, so only the functions that draw pay for it
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

T = TypeVar("T")
MAX_ELEMENTS = 256  # what a model can be trained on
MAX_CLASSES = 255  # what the eight signs of a token can tell apart, with one code left for "empty"
MAX_READ = 2000  # elements in one layout of any file: scores compare every pair of them
ROUNDING = 0.002  # of the page: a tool's rounding may put an edge this far off it

# ---- 1. The record ---------------------------------------------------------------------------------------------------


class Error(ValueError):
    """A problem that the user can mend. Commands print it as one line, with no traceback."""


@dataclass(slots=True, eq=False)  # two layouts are equal only if they are one object, so a layout can be a dict's key
class Layout:
    """One page, in pixels from the top left. In a request to a model, None (or NaN) means "you choose".

    Layout(["title", "text"], [[50, 40, 500, 30], [50, 90, 240, 600]], 612, 792)      a whole page
    Layout(["title", None], [[None, None, 500, 30], None])                            a title of this size, and one more
    """

    labels: list[Any]  # (n,) class names; every segment is called "line"
    boxes: Any = None  # (n, 4) x, y, w, h
    width: float = math.nan
    height: float = math.nan
    id: str = ""
    relations: Sequence[tuple[int, str, int]] = ()  # subject index, predicate, object index
    lines: Any = None  # (n, 4) x0, y0, x1, y1, in a drawing of segments; it then has no boxes
    extra: dict[str, Any] = field(default_factory=dict)  # the record's other keys, which are written back
    given: Sequence[int] = ()  # the elements that a model was handed whole: pictures hatch them
    mended: int = 0  # elements that a model made empty or off the page, and `place` put right: scores count them
    origin: str = ""  # the file and line of a request, for messages

    def __post_init__(self) -> None:
        """However they were given, labels become text, the page floats and the shapes an array. None becomes NaN."""
        self.labels = [None if label in (None, "") else str(label) for label in self.labels]
        self.width, self.height = self.page[:2].tolist()
        kind = "boxes" if self.lines is None else "lines"
        rows = [None] * len(self) if self.shapes is None else self.shapes
        if isinstance(rows, list):  # None may stand for one number, for a whole shape, or for all of them
            rows = [[None] * 4 if row is None else row for row in rows]
        array = np.asarray(rows, float).reshape(-1, 4)
        if len(array) != len(self):
            raise Error(f"{len(array)} {kind} but {len(self)} labels")
        setattr(self, kind, array)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def shapes(self) -> np.ndarray:
        """(n, 4) the boxes or, in a drawing, the segments."""
        return self.boxes if self.lines is None else self.lines

    @property
    def page(self) -> np.ndarray:
        """Width, height, width, height: shapes divided by this are in fractions of the page."""
        return np.array([self.width, self.height] * 2, float)

    def with_shapes(self, shapes: Any, **changes: Any) -> "Layout":
        """A copy with other shapes, of the same kind."""
        changes["boxes" if self.lines is None else "lines"] = shapes
        return replace(self, **changes)

    def select(self, index: Sequence[int]) -> "Layout":
        """These elements, in this order, with their relations. An extra list with an entry for each follows them."""
        new = {old: i for i, old in enumerate(index)}  # where each element that stays has moved to
        relations = [(new[s], p, new[o]) for s, p, o in self.relations if s in new and o in new]
        extra = dict(self.extra)
        for key, value in extra.items():
            if isinstance(value, list) and len(value) == len(self):
                extra[key] = [value[i] for i in index]
        labels = [self.labels[i] for i in index]
        shapes = self.shapes[list(index)]
        return self.with_shapes(shapes, labels=labels, relations=relations, extra=extra, given=())


def flatten(layouts: Sequence[Layout]) -> tuple[np.ndarray, np.ndarray]:
    """All E elements as (E, 4) x, y, w, h in fractions of their page, and (E,) the layout that each is from.

    One table lets numpy treat a whole data set at once, where a loop over its layouts would take seconds.
    A segment is its first end and the step to the other, so its w and h may be negative.
    """
    owner = np.repeat(np.arange(len(layouts)), [len(a) for a in layouts])
    pages = np.reshape([(a.width, a.height) * 2 for a in layouts], (-1, 4))
    xywh = np.concatenate([np.empty((0, 4))] + [a.shapes for a in layouts])
    xywh /= pages[owner]
    if any(a.lines is not None for a in layouts):
        xywh[:, 2:] -= xywh[:, :2]
    return xywh, owner


def corners(xywh: np.ndarray) -> np.ndarray:
    """(E, 4) x, y, w, h -> left, top, right, bottom."""
    start, size = xywh[:, :2], xywh[:, 2:]
    return np.hstack([start, start + size])


def faults(xywh: np.ndarray, lines: bool, margin: float = ROUNDING) -> tuple[np.ndarray, np.ndarray]:
    """Which elements are empty or inverted, and which are off the page. The margin forgives a tool's rounding."""
    size = xywh[:, 2:]
    empty = np.all(size == 0, axis=1) if lines else np.any(size <= 0, axis=1)  # a level segment has no height
    outside = (abs(corners(xywh) - 0.5) > 0.5 + margin).any(1)  # over half a page from the middle
    return empty, outside & ~empty


@cache
def fold(name: str) -> str:
    """The form in which names are compared: "Text " and "text" are one class, however an accent was typed."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find(names: Iterable[str], known: Sequence[str], what: str = "label") -> list[int]:
    """The index of each name among the known ones; for one that is not there, an error that lists them."""
    table = {fold(name): i for i, name in enumerate(known)}
    found = []
    for name in names:
        if fold(name) not in table:
            raise Error(f"unknown {what} {name!r}; the model knows: {', '.join(known)}")
        found.append(table[fold(name)])
    return found


def numbered(labels: list[str]) -> list[str]:
    """Names that tell two of a kind apart: dog#1, cat, dog#2."""
    return [f"{c}#{labels[:i].count(c) + 1}" if labels.count(c) > 1 else c for i, c in enumerate(labels)]


# ---- 2. Files --------------------------------------------------------------------------------------------------------
# Each format is first turned into records, the dicts of our own layout file, and `parse` alone checks those.
# Reading changes nothing: cleaning is section 4's job.

FORMATS = "the formats read are JSON Lines (or a JSON list) of layouts, COCO JSON and LayoutDM's .pt"
KEYS = {"id", "width", "height", "boxes", "labels", "lines", "relations"}
RELATIONS = ["left of", "right of", "above", "below", "inside", "surrounding"]  # see metrics.relation
PUBLAYNET = ["text", "title", "list", "table", "figure"]
RICO = (  # like PUBLAYNET, in the order that the field's files and FID networks number them
    "Text,Image,Icon,Text Button,List Item,Input,Background Image,Card,Web View,Radio Button,Drawer,Checkbox,"
    "Advertisement,Modal,Pager Indicator,Slider,On/Off Switch,Button Bar,Toolbar,Number Stepper,Multi-Tab,"
    "Date Picker,Map View,Video,Bottom Navigation"
).split(",")


@contextmanager
def at(where: object) -> Iterator[None]:
    """Whatever is wrong with the input that is read inside becomes one error, which says where.

    So a reader can be written for sound input: a missing key or a wrong type is caught here, and not at each use.
    """
    try:
        yield
    except UnicodeDecodeError:
        raise Error(f"{where}: this is not UTF-8 text; {FORMATS}") from None
    except json.JSONDecodeError as e:
        line = f"line {e.lineno}, " if "\n" in e.doc else ""  # for JSON Lines, `where` has the line
        raise Error(f"{where}: found {e.doc[:30]!r}, broken or cut JSON at {line}column {e.colno}; {FORMATS}") from None
    except KeyError as e:
        raise Error(f"{where}: {e} is missing") from None
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError, RecursionError) as e:
        raise Error(f"{where}: {e}") from None


@lru_cache(maxsize=4096, typed=True)  # so there is one copy of each name, however many boxes carry it
def as_name(label: object) -> str:
    """A label or a predicate from a file, as text."""
    if type(label) not in (str, int) or label == "":
        raise Error(f"{label!r} is not a name: use text or a whole number")
    return str(label)


def as_relation(triple: Any, n: int) -> tuple[int, str, int]:
    """A relation from a file, between two of its layout's n elements."""
    match triple:
        case [s, predicate, o] if all(type(i) is int and 0 <= i < n for i in (s, o)):
            return s, as_name(predicate), o
    raise Error(f"relation {triple} is not [subject, predicate, object] with indices from 0 to {n - 1}")


def parse(record: Any, request: bool = False) -> Layout:
    """Check one record of the layout format. A `request` may leave out, or set to null, what the model is to choose."""
    # Keys are matched in any case. A record is a drawing if it has lines and no boxes.
    r = {key.lower(): value for key, value in record.items()} if isinstance(record, dict) else {}
    kind = "lines" if r.get("lines") is not None and not r.get("boxes") else "boxes"
    labels = ["line"] * len(r["lines"]) if kind == "lines" else r.get("labels")
    if not isinstance(labels, list):
        raise Error(f"expected one layout, whose 'labels' is a list of names, and found {str(record)[:60]}; {FORMATS}")
    if len(labels) > MAX_READ:
        raise Error(f"{len(labels):,} elements in one layout; the limit is {MAX_READ:,}")
    labels = [None if request and name is None else as_name(name) for name in labels]

    # Missing shapes and nulls become NaN, which only a request may hold.
    shapes = r.get(kind) or [None] * len(labels)
    for row in shapes:
        if row is not None and (type(row) is not list or len(row) != 4):
            raise Error(f"each of the {kind} must be a list of four numbers")
    a = Layout(labels, lines=shapes) if kind == "lines" else Layout(labels, shapes)
    if not request and not np.isfinite(a.shapes).all():
        raise Error(f"the {kind} are missing, or hold NaN, null or infinity")

    # The page is needed to place boxes, so an image that nobody labelled may lack it.
    for side in "width", "height":
        if r.get(side) is not None:
            setattr(a, side, float(r[side]))
            if not 0 < getattr(a, side) < math.inf:
                raise Error(f"the page's {side} is {r[side]}; it must be above 0")
        elif labels and not request:
            raise KeyError(side)

    a.relations = [as_relation(triple, len(a)) for triple in r.get("relations") or ()]
    a.id = "" if r.get("id") is None else str(r["id"])
    a.extra = {key: record[key] for key in record if key.lower() not in KEYS}
    return a


def json_lines(path: Path) -> Iterator[tuple[str, bytes]]:
    """Where each record of a JSON Lines file stands, and its bytes: bad ones are then blamed on their own line."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if text := line.removeprefix(codecs.BOM_UTF8).strip():
                yield f"line {number}", text


def without_mask(entry: dict[str, Any]) -> dict[str, Any]:
    """Masks are most of a COCO file, and we need none: drop each as soon as it is read."""
    if "bbox" in entry:
        entry.pop("segmentation", None)
    return entry


def json_file(path: Path) -> Iterable[tuple[str, Any]]:
    """The records of a .json file, which may be COCO's, a list of ours, or our lines under another name."""
    with at(path):
        text = path.read_text("utf-8-sig").strip()
        content, end = json.JSONDecoder(object_hook=without_mask).raw_decode(text)
        if end < len(text):  # more follows the first value
            return json_lines(path)
        if isinstance(content, dict) and "annotations" in content:
            return coco_records(content, path)
    records = content if isinstance(content, list) else [content]
    return [(f"record {k}", record) for k, record in enumerate(records, 1)]


def coco_records(coco: dict[str, Any], path: Path) -> list[tuple[str, Any]]:
    """COCO JSON is a list of images, a list of categories, and a list of boxes that point into both."""
    # Ids are compared as text, because some tools write 7 in one list and "7" in another.
    names = {str(c["id"]): c["name"] for c in coco["categories"]}
    pages: dict[str, Any] = {}
    for image in coco["images"]:
        page = {key: image[key] for key in image if key.lower() in ("width", "height")}
        page.update(id=image.get("file_name", image["id"]), boxes=[], labels=[])
        pages[str(image["id"])] = page
    if len(pages) < len(coco["images"]):
        raise Error("two images have the same id")

    # A panoptic file nests each image's boxes in one annotation.
    found = [a | part for a in coco["annotations"] for part in a.get("segments_info", [{}])]
    # A crowd is not one object. But labelling tools call every painted mask a crowd: CVAT, which adds "attributes".
    single = [a for a in found if a.get("iscrowd") not in (1, "1") or "attributes" in a] or found
    if len(single) < len(found):
        note(f"{path}: left out {len(found) - len(single):,} crowd regions, which are not single objects")
    for a in single:
        image, category = str(a["image_id"]), str(a["category_id"])
        if image not in pages or category not in names:
            raise Error(f"an annotation's image {image} or category {category} is not listed in the file")
        pages[image]["boxes"].append(upright(a["bbox"], a.get("attributes")))
        pages[image]["labels"].append(names[category])
    return [(f"image {page['id']}", page) for page in pages.values()]


def upright(box: list[float], attributes: object) -> list[float]:
    """CVAT gives a turned box as it was before the turn. This is the upright box around it."""
    if not isinstance(attributes, dict) or not attributes.get("rotation"):
        return box
    angle = math.radians(float(attributes["rotation"]))
    start, size = np.array(box, float).reshape(2, 2)
    turned = abs(math.cos(angle)) * size + abs(math.sin(angle)) * size[::-1]  # w' = w |cos| + h |sin|; h' likewise
    start += (size - turned) / 2  # the centre stays
    return np.round([*start, *turned], 6).tolist()


def load_tensors(path: Path, stand_ins: Sequence[Any] = ()) -> Any:
    """torch.load, in the form that cannot run code. Of the classes that a file names, only `stand_ins` are made."""
    allowed = torch.serialization.safe_globals(list(stand_ins))
    with path.open("rb") as file, allowed, warnings.catch_warnings(action="ignore"):
        try:
            if zipfile.is_zipfile(file) and zipfile.ZipFile(file).testzip():  # torch ignores the file's checksums
                raise ValueError
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # a damaged file can fail anywhere in the unpickler, with any exception
            raise Error(f"{path}: cut short, damaged, or not the kind of .pt file that is needed here") from None


def layoutdm_file(path: Path) -> Iterator[tuple[str, Any]]:
    """LayoutDM's .pt pickles torch_geometric objects. Empty classes under their names receive the fields."""
    pickled = ["data.Data", "data.DataEdgeAttr", "data.DataTensorAttr", "storage.GlobalStorage"]
    classes = [(type(name, (), {}), f"torch_geometric.data.{name}") for name in pickled]
    loaded = load_tensors(path, [*classes, (lambda *_: {}, "collections.defaultdict"), dict])
    if not isinstance(loaded, tuple):
        raise Error(f"{path}: found a {type(loaded).__name__}, not LayoutDM's (data, slices); {FORMATS}")
    with at(f"{path} (read as a LayoutDM data set)"):
        store = loaded[0]._store._mapping  # "x": (E, 4) boxes; "y": (E,) classes; "attr": lists, by page
        attr = store["attr"]
        # The file has no class names. Two sets are known by the names of their pages; any other keeps its numbers.
        labels = store["y"].tolist()
        for pattern, names in (r"PMC\d+_\d+\.jpg", PUBLAYNET), (r"(semantic_annotations/)?\d+\.json", RICO):
            if re.fullmatch(pattern, str(attr["name"][0])):
                labels = [names[number] for number in labels]
        xywh = store["x"].double().numpy()
        xywh[:, :2] -= xywh[:, 2:] / 2  # it stores centres, in fractions of the page
        pages = np.transpose([attr["width"], attr["height"]]).tolist()
        # All pages' elements are in one table, and the slices say where each page's begin.
        spans = itertools.pairwise(loaded[1]["x"].tolist())
        for (i, j), (w, h), name in zip(spans, pages, attr["name"], strict=True):
            boxes = (xywh[i:j] * (w, h, w, h)).tolist()
            yield f"page {name}", dict(id=name, width=w, height=h, boxes=boxes, labels=labels[i:j])


@contextmanager
def no_collection() -> Iterator[None]:
    """Python would search millions of new lists for cycles, again and again: half of the time to load a large set."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@no_collection()
def read(path: str | Path, request: bool = False) -> list[Layout]:
    """Every layout of a file, as it stands. The file's ending says what format it has."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise Error(f"{path}: no such file")
    reader = {".json": json_file, ".pt": layoutdm_file}.get(path.suffix.lower(), json_lines)
    layouts: list[Layout] = []
    for where, record in reader(path):
        with at(f"{path}, {where}"):
            a = parse(json.loads(record.decode()) if isinstance(record, bytes) else record, request)
            if layouts and (a.lines is None) != (layouts[0].lines is None):
                raise Error("one file holds either boxes or lines, not both")
        a.id = a.id or str(len(layouts) + 1)  # splits go by ids, so each layout needs one
        a.origin = f"{path}, {where}, " if request else ""  # a request may yet be refused, once the model is known
        layouts.append(a)
    if not layouts:
        raise Error(f"{path}: the file holds no layouts")
    return layouts


def write_bytes(path: str | Path, content: bytes) -> None:
    """Write beside the target, then rename: a crash or a full disk leaves the old file whole."""
    path = Path(path).expanduser()
    partial = Path(f"{path}.{uuid.uuid4().hex[:8]}.partial")  # several processes may write one file at once
    partial.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the new name on bytes that never reached the disk
        partial.replace(path)
    except OSError as e:
        raise Error(f"could not write {path} ({e.strerror}); any earlier file of that name is unchanged") from None
    finally:
        partial.unlink(missing_ok=True)


def write(path: str | Path, layouts: Sequence[Layout]) -> None:
    """Save layouts as JSON Lines. What a request leaves open is written as null."""
    text = []
    for a in layouts:
        record: dict[str, Any] = {"id": a.id}
        for side, length in ("width", a.width), ("height", a.height):
            if length > 0:  # not NaN
                record[side] = int(length) if length == int(length) else length
        shapes = np.where(np.isnan(a.shapes), np.array(None), a.shapes).tolist()  # JSON has no NaN
        record |= {"boxes": shapes, "labels": a.labels} if a.lines is None else {"lines": shapes}
        if a.relations:
            record["relations"] = a.relations
        line = json.dumps(record | a.extra, ensure_ascii=False, default=lambda array: array.tolist())  # or a tensor
        text.append(line + "\n")
    write_bytes(path, "".join(text).encode("utf-8", "backslashreplace"))  # half an emoji stays a JSON escape


def save_tensors(path: str | Path, content: object) -> None:
    """torch.save, through `write_bytes`."""
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_bytes(path, buffer.getvalue())


# ---- 3. Built-in sets: made up, seeded, and always called synthetic --------------------------------------------------
# They let every model run with no download. A run on one resumes only while it stays the same, draw for draw.


def synthetic_page(rng: random.Random) -> Layout:
    """A page of an article: perhaps a figure across the top, then blocks poured into one or two columns."""
    margin = rng.choice([50, 60, 72])  # on US Letter, 612 x 792 points, with lines of 12
    top: float = rng.choice([56, 72])
    columns = rng.choice([1, 2, 2])
    boxes, labels = [], []

    def pour(x: float, y: float, w: float, kind: str) -> float:
        """Set one block at (x, y), with its caption or first paragraph; return where the next one starts."""
        heights = {"title": 12, "text": 12 * rng.randint(5, 18), "list": 12 * rng.randint(4, 9)}
        block = [(kind, heights.get(kind, rng.randint(120, 260)))]  # each part's label and height
        if under := {"title": heights["text"], "figure": 24, "table": 12}.get(kind):  # the text that follows
            block.append(("text", under))
        if y + sum(h + 8 for _, h in block) > 720:  # no room for it: one paragraph ends the column
            block = [("text", int(740 - y))]
        for label, h in block:
            indent = 14 if label == "list" else 0
            length = round(w * rng.uniform(0.3, 0.8)) if label == "title" else w - indent  # a title ends short
            boxes.append([x + indent, y, length, h])
            labels.append(label)
            y += h + 8
        return y

    if rng.random() < 0.35:  # something wide, above the columns
        top = pour(margin, top, 612 - 2 * margin, rng.choice(["figure", "table"]))
    w = (612 - 2 * margin - 18 * (columns - 1)) / columns  # of a column, with gutters of 18
    for column in range(columns):
        y = top
        while y < 730:
            [kind] = rng.choices(PUBLAYNET, [12, 5, 1, 1, 2])
            y = pour(margin + column * (w + 18), y, w, kind)
    return Layout(labels, boxes, 612, 792) if len(labels) <= 16 else synthetic_page(rng)  # too long: try again


def synthetic_room(rng: random.Random) -> Layout:
    """A room in one-point perspective: the far wall, its four edges to the frame, a window and a door."""
    u = rng.uniform
    left, top = u(90, 190), u(60, 150)
    right, bottom = u(320, 420), u(340, 440)
    eye = np.array([u(230, 280), 250])  # the vanishing point
    wall = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])  # the far one

    def nearer(point: np.ndarray, share: float) -> np.ndarray:  # along the ray from the eye, up to the frame
        room = np.where(point > eye, 512 - point, point)  # to the frame, in x and in y
        return point + share * (point - eye) * np.min(room / abs(point - eye))

    paths = [[*wall, wall[0]]]  # each is a run of points, joined by segments
    paths += [[corner, nearer(corner, 1)] for corner in wall]
    if rng.random() < 0.8:  # a window in the far wall
        x0, y0 = left + u(20, 50), top + u(25, 60)
        x1, y1 = right - u(20, 50), bottom - u(70, 110)
        paths.append([(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)])
    lintel = top + 0.3 * (bottom - top) - eye[1]  # from the eye's level to a door's top, at the far wall
    for foot in wall[2:]:
        if rng.random() < 0.6:  # a door in this side wall: like all else, it grows with its distance from the eye
            back, front = nearer(foot, u(0.15, 0.3)), nearer(foot, u(0.6, 0.85))
            heads = [(x, eye[1] + lintel * (x - eye[0]) / (foot[0] - eye[0])) for x, _ in (back, front)]
            paths.append([back, *heads, front])
    lines = [[*a, *b] for path in paths for a, b in itertools.pairwise(path)]
    return Layout(["line"] * len(lines), None, 512, 512, lines=np.round(lines, 2).clip(0, 512))


def synthetic_scene(rng: random.Random) -> Layout:
    """Sky over grass, with a few things that stand on the grass and look larger when nearer."""
    horizon = rng.uniform(160, 280)
    sizes = {"person": (70, 190), "dog": (100, 70), "tree": (150, 250), "house": (230, 190), "car": (210, 90)}
    boxes = [[0, 0, 640, horizon], [0, horizon, 640, 480 - horizon]]
    things = rng.choices(list(sizes), k=rng.randint(1, 4))
    for label in things:
        foot = rng.uniform(horizon + 60, 470)  # lower on the page is nearer
        w, h = (side * foot / 480 * rng.uniform(0.85, 1.15) for side in sizes[label])
        boxes.append([rng.uniform(0, 640 - w), foot - h, w, h])
    return Layout(["sky", "grass", *things], np.round(boxes, 2), 640, 480)


# name: (what makes one layout, how many there are)
BUILT_IN = {"synthetic": (synthetic_page, 1600), "rooms": (synthetic_room, 4000), "scenes": (synthetic_scene, 4000)}

# ---- 4. Data sets: finding, cleaning, splitting ----------------------------------------------------------------------
# `load`, at the end of this section, is the whole story. Two rules: whatever is dropped or changed is counted in the
# report, and data that is probably being misread is refused.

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
ENDINGS = ".jsonl", ".ndjson", ".json", ".pt"  # of the files in a folder that may hold layouts
SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
Splits = dict[str, list[Layout]]
Counts = Counter[str]  # for the report: how often each thing was done, by a sentence with a {} for that number
Source = str | Path | Sequence[Layout]  # a name, a file, a folder, or the layouts themselves


def home() -> Path:
    """Where named data sets live: LAYOUT_DATA, or else the user's cache folder."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    return Path(os.environ.get("LAYOUT_DATA") or Path(cache, "minlayout")).expanduser()


def locate(source: str | Path) -> Path:
    """Where a data set's name or path points."""
    name = str(source).lower()
    return home() / name if name in NAMED else Path(source).expanduser()


def download_sample(path: Path) -> None:
    """Fetch the 11,142 pages of PubLayNet's validation set, and keep them only if they are the expected bytes."""
    import http.client  # slow to import, and seldom needed
    import urllib.request

    note(f"Downloading the PubLayNet sample (4 MB) to {path}")
    try:
        with urllib.request.urlopen(SAMPLE_URL, timeout=5) as response:
            content = response.read(8_000_000)
        if hashlib.sha256(content).hexdigest() != SAMPLE_SHA256:  # checked in memory: a bad file never lands
            raise OSError("what arrived is cut short or is another file")
    except (OSError, http.client.HTTPException) as e:
        advice = f"Save {SAMPLE_URL} as {path}. With no --dataset, nothing is downloaded."
        raise Error(f"could not download PubLayNet ({e}). {advice}") from None
    write_bytes(path, content)


def layout_files(folder: Path) -> dict[Path, str | None]:
    """A folder's layout files, and the split that each is named for. With none of its own, those of its subfolders."""

    def look(pattern: str) -> list[Path]:
        return [f for f in sorted(folder.glob(pattern)) if f.suffix.lower() in ENDINGS]

    if own := look("[!.]*"):  # hidden files are the system's, such as a Mac's ._train.json
        return {f: SPLITS.get(f.stem.lower()) for f in own}
    found = {}
    for f in look("*/[!.]*"):
        # Labelling tools write valid/_annotations.coco.json, or annotations/instances_Train.json.
        words = re.findall("[a-z]+", f"{f.parent.name} {f.stem}".lower())
        found[f] = next((SPLITS[word] for word in words if word in SPLITS), None)
    return found


def fetch(source: str | Path) -> tuple[str, Splits]:
    """What a name, file or folder is, in words, and its layouts as they stand. One file is all "train"."""
    name, path = str(source).lower(), locate(source)
    files = layout_files(path)
    if name in BUILT_IN:
        # Made-up layouts must never pass for the user's own. A run's folder of this name holds only our outputs.
        held = {f.stem for f in files if f.parent == path}
        if path.is_file() or held - {"samples", "model", "metrics"}:
            raise Error(f"{source!r} is a built-in synthetic set, and also here: for your own, write ./{source}")
        make, count = BUILT_IN[name]
        rng = random.Random(0)
        made = [replace(make(rng), id=f"synthetic-{i}") for i in range(count)]
        return make.__name__.replace("_", " ") + "s", {"train": made}
    if path.is_file():
        return path.name, {"train": read(path)}
    splits = [s for s in files.values() if s]  # a folder brings its own splits if it has one file for each
    if "train" in splits and len(splits) == len(set(splits)):
        return f"{path.resolve().name} (own splits)", {s: read(f) for f, s in files.items() if s}
    if name == "publaynet" and "train" not in splits:
        sample = path / "sample.pt"
        if not sample.exists():
            download_sample(sample)
        return "the PubLayNet sample (not the full set)", {"train": read(sample)}
    if len(files) == 1:
        [only] = files
        return f"{path.resolve().name} ({only.name})", {"train": read(only)}

    # There is nothing to read, so say what is there instead, or where to get it.
    if found := ", ".join(sorted(f.name for f in path.glob("*"))[:4]):
        raise Error(f"{path}: found {found}; expected one layout file, or train, val and test; {FORMATS}")
    if name in NAMED:
        raise Error(f"no {name} in {path}. Get {NAMED[name][1]}, then in a clone: python tools/prepare.py {name} FILE")
    raise Error(f"{source}: no such layout file, folder or data set (names: {', '.join([*BUILT_IN, *NAMED])})")


def as_if_read(layouts: Sequence[Layout]) -> list[Layout]:
    """Layouts from Python, held to what `read` makes sure of: nothing is left open, and each has an id."""
    whole = np.isfinite(flatten(layouts)[0]).all() and all(None not in a.labels for a in layouts)
    if not layouts or not whole:
        raise Error("training needs whole layouts: each with its width, height, labels and boxes")
    return [replace(a, id=str(a.id or i)) for i, a in enumerate(layouts, 1)]


def check_scale(layouts: Sequence[Layout], source: object) -> None:
    """Refuse fractions where pixels belong: on a real page, every coordinate is then under 1.5."""
    pixels = [a.shapes for a in layouts if a.width > 4]  # on a page of 1 x 1, fractions are right
    if pixels and 0 < np.nanmax(abs(np.vstack(pixels)), initial=0) <= 1.5:
        raise Error(f"{source}: the coordinates look normalised to 0..1; multiply them by the page's width and height")


def check_units(layouts: Sequence[Layout], source: object) -> None:
    """Refuse boxes in some other convention, which would otherwise train a wrong model without a word."""
    some = layouts[:: len(layouts) // 20_000 + 1]  # enough to tell
    check_scale(some, source)
    ends = corners(flatten(some)[0]).reshape(-1, 2, 2)  # (E, 2 corners, x and y)
    whole = abs(np.diff(ends, axis=1)) + 1e-9  # each box's width and height...
    visible = abs(np.diff(ends.clip(0, 1), axis=1)) + 1e-9  # ...and how much of those is on the page
    lost = 1 - (visible / whole).prod(2)  # the share of each box that is off its page: in sound data, under 0.1%
    if lost.sum() > max(1, 0.05 * len(lost)):  # one stray box in a tiny file is no convention
        raise Error(
            f"{source}: {lost.mean():.0%} of the average box is off its page. Boxes must be [x, y, width, height] "
            "from the top left: are these centres or corners, at another scale, or the page's width and height swapped?"
        )


def tidy_up(layouts: list[Layout], min_area: float, counts: Counts) -> None:
    """Trim elements to their page, and drop those that cannot be learned from. `counts` notes each.

    To drop all that overhangs would be simpler, but a background that bleeds by two pixels would lose its whole class.
    """
    lines = layouts[0].lines is not None
    xywh, owner = flatten(layouts)
    # Trim first. A box that is wholly off its page is then empty, and goes with those that always were.
    _, outside = faults(xywh, lines)
    trimmed = corners(xywh[outside]).clip(0, 1)
    trimmed[:, 2:] -= trimmed[:, :2]
    xywh[outside] = trimmed
    empty, _ = faults(xywh, lines)
    small = ~empty & (xywh[:, 2] * xywh[:, 3] <= min_area) & (min_area > 0)
    counts["trimmed {:,} elements to their page"] += (outside & ~empty).sum()
    counts["dropped {:,} elements that are empty, inverted or wholly off the page"] += empty.sum()
    counts[f"dropped {{:,}} elements that are not over {min_area:.0%} of the page"] += small.sum()
    unfit = empty | small
    for i in np.unique(owner[outside | unfit]):  # only these layouts are rebuilt
        a = layouts[i]
        own = np.searchsorted(owner, i) + np.arange(len(a))  # its rows of the table
        shapes = corners(xywh[own]) if lines else xywh[own]
        a = a.with_shapes(np.where(outside[own, None], shapes * a.page, a.shapes))  # the others stay exact
        layouts[i] = a.select(np.flatnonzero(~unfit[own]).tolist())


def drop_unfit(layouts: list[Layout], fewest: int, most: int, relations: int, counts: Counts) -> list[Layout]:
    """The layouts that have from `fewest` to `most` elements, and at most so many relations."""
    kept = []
    for a in layouts:
        if len(a) < max(1, fewest):
            counts["dropped {:,} " + (f"layouts with fewer than {fewest} elements" if len(a) else "empty layouts")] += 1
        elif len(a) > most:
            counts[f"dropped {{:,}} layouts with more than {most} elements"] += 1
        elif len(a.relations) > relations:
            counts[f"dropped {{:,}} layouts with more than {relations} relations"] += 1
        else:
            kept.append(a)
    return kept


def signature(a: Layout) -> int:
    """A number that copies of a layout share, whatever their ids and the order of their elements."""
    elements = map(np.ndarray.tobytes, a.shapes)  # each one's four numbers
    return hash(frozenset(zip(a.labels, elements, strict=True)))


def split(parts: Splits, counts: Counts) -> Splits:
    """Cut the missing splits from the training part, 85 : 5 : 10, by a hash of each id.

    A layout therefore stays in its split when others are added or removed. Copies follow the first of them: tools
    export one page under several names, and with one on each side, a model that only memorised would score well.
    """
    own = {s: parts[s] for s in ("val", "test") if s in parts}
    if list(own) == ["val"]:  # where only a validation set is published, the field tests on it
        own = {"test": own["val"]}
    cut: Splits = {"train": [], "val": [], "test": []}
    first: dict[int, str] = {}  # the split of the first layout that had each signature
    # Python's own hash of text changes from run to run, and a checksum does not.
    percents = [zlib.crc32(a.id.encode("utf-8", "replace")) % 100 for a in parts["train"]]
    if percents and np.median(percents) < 15:  # the ids are all one, or these are another set's held-out layouts
        percents = [zlib.crc32(str(i).encode()) % 100 for i in range(len(percents))]
    for a, percent in zip(parts["train"], percents, strict=True):
        name = "test" if percent < 10 else "val" if percent < 15 else "train"
        key = signature(a)
        if key not in first:
            first[key] = "train" if name in own else name  # a split that the data brings is not cut as well
        elif first[key] != "train":  # training on it would leak, and scoring it twice would skew
            continue
        cut[first[key]].append(a)
    if len(first) < 20:  # too few to spare any
        cut = {"train": parts["train"], "val": [], "test": []}
        counts["cut no split from only {:,} distinct layouts"] = len(first)
    counts["left out {:,} copies of held-out layouts"] = len(parts["train"]) - sum(map(len, cut.values()))
    return cut | own


@dataclass
class Schema:
    """What a model must remember of its data. It travels in the checkpoint."""

    name: str  # of the data set, for titles
    labels: list[str]  # the classes, in the order of their numbers
    predicates: list[str]  # the relations that the data states
    slots: int  # most elements in a layout
    lines: bool  # segments, not boxes
    pages: list[list[float]]  # the least width and height, the commonest page, and the greatest
    frames: list[list[float]] = field(default_factory=list)  # width, height, elements, and how many layouts are so
    smallest: Sequence[float] = (0.002, 0.002)  # the least w and h of a box, in pages
    collisions: Sequence[float] = (math.inf, math.inf)  # how much real layouts collide: see metrics.collisions
    unused: Sequence[str] = ()  # labels that a model knows from earlier training, and that this data lacks

    @property
    def longest_side(self) -> float:
        return max(self.pages[2])


@dataclass
class Dataset:
    """What `load` returns. A model learns from `train` alone."""

    schema: Schema
    train: list[Layout]
    val: list[Layout]  # for the held-out loss, and for tuning
    test: list[Layout]  # for the final scores only
    raw: list[Layout]  # everything, as it was read
    report: str  # what was loaded and dropped
    source: str  # how to load it again

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.train)  # once, because every checkpoint holds it


def fingerprint(layouts: Sequence[Layout]) -> str:
    """A hash of the layouts' content, which tells whether a run or a cached network belongs to them."""
    words = json.dumps([(a.labels, a.relations) for a in layouts])
    return hashlib.sha256(flatten(layouts)[0].tobytes() + words.encode()).hexdigest()[:16]


def spellings(names: Iterable[str], notes: list[str]) -> list[str]:
    """The distinct names, commonest first. Names that differ only in case or spacing become one, with a note."""
    counts = Counter(names)
    kept: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):  # the commonest spelling wins
        if kept.setdefault(fold(name), name) != name:
            notes.append(f"read {name!r} as {kept[fold(name)]!r}")
    return list(kept.values())


def summarise(name: str, parts: Splits, slots: int, notes: list[str]) -> Schema:
    """The schema of cleaned and split layouts. What the user should know of it is added to `notes`."""
    kept = [a for part in parts.values() for a in part]
    labels = spellings((label for a in kept for label in a.labels), notes)
    if len(labels) > MAX_CLASSES:
        raise Error(f"{name}: {len(labels):,} classes; the limit is {MAX_CLASSES}")
    predicates = spellings((p for a in kept for _, p, _ in a.relations), notes)
    sizes = [(a.width, a.height) for a in kept]
    least, greatest = np.percentile(sizes, [0, 100], axis=0).tolist()
    pages = [least, list(statistics.mode(sizes)), greatest]
    slots = slots or max(map(len, kept))
    schema = Schema(name, labels, predicates, slots, kept[0].lines is not None, pages)
    # Page sizes and lengths, which samples are drawn from. 20,000 layouts give their shares well enough.
    some = parts["train"][:: len(parts["train"]) // 20_000 + 1]
    frames = Counter((a.width, a.height, len(a)) for a in some)
    schema.frames = [[*frame, count] for frame, count in frames.items()]
    schema.smallest = flatten(kept)[0][:, 2:].min(0).tolist()
    return schema


def keep_numbers(schema: Schema, earlier: Schema) -> Schema:
    """For training on from earlier weights: their labels keep their numbers, by name, and new ones follow.

    Labels are numbered by frequency, so without this, what the weights learned of "text" could go to "figure".
    """
    if schema.lines != earlier.lines:
        raise Error("--init: one of the weights and the data is for boxes, and the other for line segments")
    new = {fold(label): label for label in schema.labels}
    unused = [label for label in earlier.labels if fold(label) not in new]
    labels = [new.pop(fold(label), label) for label in earlier.labels]  # in the new data's spelling, if it has them
    labels += new.values()
    if len(labels) > MAX_CLASSES:
        raise Error(f"--init: with the earlier ones there are {len(labels)} classes; the limit is {MAX_CLASSES}")
    return replace(schema, labels=labels, unused=unused)


@no_collection()
def load(source: Source, slots: int = 0, fewest: int = 1, min_area: float = 0.0, relations: int = 10**9) -> Dataset:
    """Layouts made ready for training: checked, cleaned and split, with every drop counted.

    A layout needs from `fewest` to `slots` elements (0 follows the data), and an element over `min_area` of its page.
    """
    # Find them.
    if isinstance(source, str | Path):
        name, parts = fetch(source)
        is_name = str(source).lower() in BUILT_IN | NAMED
        where = str(source if is_name else locate(source).absolute())
    else:
        name, parts, where = "your layouts", {"train": as_if_read(source)}, ""
    raw = [a for part in parts.values() for a in part]
    if len({a.lines is None for a in raw}) > 1:
        raise Error(f"{name}: some layouts hold boxes and some hold lines")
    check_units(raw, name)

    # Clean their elements, and then drop layouts. The work grows as the square of a layout's length, so a few freaks
    # may not set the limit.
    counts = Counts()
    for part in parts.values():
        tidy_up(part, min_area, counts)
    lengths = [len(a) for part in parts.values() for a in part]
    usual = int(np.clip(2 * np.percentile(lengths, 99), 32, MAX_ELEMENTS))
    most = slots or NAMED.get(where.lower(), [0])[0] or usual  # the user's limit, or the papers', or the data's
    parts = {s: drop_unfit(part, fewest, most, relations, counts) for s, part in parts.items()}

    # Split what is left, and describe it.
    parts = split(parts, counts)
    notes = [what.format(count) for what, count in counts.items() if count]
    if not parts["train"]:
        raise Error(f"{name}: nothing is left to train on: {'; '.join(notes)}")
    schema = summarise(name, parts, slots, notes)
    sizes = ", ".join(f"{len(part):,} {s}" for s, part in parts.items())
    kind = "segments" if schema.lines else f"boxes of {len(schema.labels)} classes"
    report = [f"Loaded {name}: {len(raw):,} layouts", *notes, f"kept {sizes}; up to {schema.slots} {kind}"]
    return Dataset(schema, **parts, raw=raw, report="\n  ".join(report), source=where)


# ---- 5. Rows: layouts as tensors -------------------------------------------------------------------------------------
# B layouts become "rows" of shape (B, N, ROW), one row for each of N slots. A request is the same array, with NaN
# wherever the model is to choose. A title and a text on US Letter, in three slots:
#
#       x     y     w     h    page w  page h  class
#     0.08  0.05  0.82  0.04    0.77    1.00     2
#     0.08  0.11  0.39  0.76    0.77    1.00     1
#      NaN   NaN   NaN   NaN    0.77    1.00     0

XYWH = slice(0, 4)  # the element, in fractions of its page
WH = slice(2, 4)
PAGE = slice(4, 6)  # the page's width and height, over the longest side in the data
LABEL = 6  # its class, from 1; 0 is an empty slot
ROW = 7


def to_rows(layouts: Sequence[Layout], schema: Schema) -> Tensor:
    """Each layout's elements, in their order, and then empty slots."""
    if (longest := max(map(len, layouts), default=0)) > schema.slots:
        raise Error(f"a layout has {longest} elements; this model's limit is {schema.slots}")
    xywh, owner = flatten(layouts)
    slot = np.arange(len(owner)) - np.searchsorted(owner, owner)  # (E,) each element's place in its layout
    names = [name for a in layouts for name in a.labels]
    numbers = iter(find(filter(None, names), schema.labels))  # of those that are not left open
    pages = np.reshape([(a.width, a.height) for a in layouts], (-1, 1, 2))

    rows = np.full((len(layouts), schema.slots, ROW), np.nan, np.float32)
    rows[..., PAGE] = pages / schema.longest_side
    rows[..., LABEL] = 0
    rows[owner, slot, XYWH] = xywh
    rows[owner, slot, LABEL] = [1 + next(numbers) if name else math.nan for name in names]
    return torch.from_numpy(rows)


def nearest_pages(pages: np.ndarray, schema: Schema) -> np.ndarray:
    """For each of these (B, 2) pages, the most like it in the data: in shape above all, and then in size.

    A network's page is only nearly right, and between A4 upright and A4 on its side lies no page that exists.
    """
    if not schema.frames:  # a checkpoint of format 1 knows only their range
        return pages.clip(schema.pages[0], schema.pages[2])
    real = np.unique(np.array(schema.frames)[:, :2], axis=0)
    measure = np.array([[1, 0, 20], [0, 1, -20]])  # ln width, ln height, and 20 times ln(width / height)
    ours, theirs = (torch.from_numpy(np.log(p.clip(1e-9)) @ measure) for p in (pages, real))
    nearest = torch.cdist(ours, theirs, p=1).argmin(1).numpy()
    return np.where(np.isnan(pages), np.nan, real[nearest])  # a page that is left open stays so


def draw_counts(requests: Sequence[Layout], schema: Schema, luck: Tensor) -> Tensor:
    """For each request, the length of a training layout that is at least as long, and whose page has about its shape.

    `luck` is uniform in [0, 1): laid along the running total of the chances, a number lands on one layout. If there
    are fewer numbers than requests, they are used in turn.
    """
    luck = luck.cpu()[torch.arange(len(requests)) % len(luck)]
    have = torch.tensor([len(a) for a in requests])
    width, height, count, how_many = torch.tensor(schema.frames).T  # (F,) each page size and length in the data
    shape = torch.tensor([[a.width / a.height] for a in requests])
    unlike = (shape * height / width).log().abs().nan_to_num()  # (B, F); 0 if the request has no page
    too_short = count < have[:, None]
    chance = (how_many.log() - 20 * unlike - 1e3 * too_short).softmax(-1)  # (B, F) a shape 5% off counts a third
    passed = chance.cumsum(-1)[:, :-1] <= luck[:, None]
    return count[passed.sum(-1)].long().maximum(have)


def extended(a: Layout, count: int) -> Layout:
    """A copy of a request, filled up to `count` elements with ones that are wholly open."""
    more = [None] * (count - len(a))
    return a.with_shapes([*a.shapes, *more], labels=[*a.labels, *more])


def from_rows(rows: Tensor, schema: Schema, requests: Sequence[Layout] = ()) -> list[Layout]:
    """Back to pixels, on a page that the data has. A request's elements lead its rows, and keep what they gave."""
    array = rows.cpu().double().numpy()
    pages = nearest_pages(array[:, 0, PAGE] * schema.longest_side, schema)
    layouts = []
    for i, request in enumerate(requests or [Layout([])] * len(array)):
        filled = array[i, array[i, :, LABEL] > 0]  # (n, ROW)
        chosen = [schema.labels[int(number) - 1] for number in filled[:, LABEL]]
        a = extended(request, len(filled))
        a.id = a.id or str(i + 1)
        a.labels = [asked or name for asked, name in zip(a.labels, chosen, strict=True)]  # in the user's spelling
        if math.isnan(a.width):
            a.width, a.height = pages[i].tolist()
        layouts.append(place(a, filled[:, XYWH], schema))
    return layouts


def place(request: Layout, xywh: np.ndarray, schema: Schema) -> Layout:
    """Answer a request with a model's (n, 4) boxes, in fractions of the page. Whatever it gave comes back exactly."""
    page, given = request.page, request.shapes  # (n, 4) in pixels; NaN wherever the model chose
    if schema.lines:
        shapes = corners(xywh).clip(0, 1)
    else:  # a box stays on its page: one of a given size moves, and any other is trimmed
        given_start, given_size = np.hsplit(given / page, 2)
        room = 1 - np.fmax(given_size, schema.smallest)  # the furthest that it can start; fmax passes over NaN
        start = np.minimum(xywh[:, :2], room).clip(0)
        start = np.where(np.isnan(given_start), start, given_start)
        size = np.minimum(xywh[:, 2:], 1 - start).clip(schema.smallest)
        shapes = np.hstack([start, size])
    digits = 5 - int(math.log10(page.max()))  # six digits of the page's longer side, whatever its unit
    shapes = np.where(np.isnan(given), (shapes * page).round(digits), given)

    # Putting a box right must not hide that the model got it wrong, so count those for the scores.
    whole = ~np.isnan(given).any(1)
    mended = int((np.any(faults(xywh, schema.lines), 0) & ~whole).sum())
    boxes, lines = (None, shapes) if schema.lines else (shapes, None)
    kept = np.flatnonzero(whole).tolist()
    return replace(request, boxes=boxes, lines=lines, extra=dict(request.extra), given=kept, mended=mended)


# ---- 6. Requests: layouts with gaps ----------------------------------------------------------------------------------
# Every task is the same request with other gaps. No elements is a free sample; labels alone, or labels and sizes, are
# the papers' two conditional tasks; a few whole boxes, with leave to add more, is completion.


def keep(layouts: Sequence[Layout], what: str) -> list[Layout]:
    """Turn layouts into requests that keep their "labels", their labels and "sizes", or their whole "boxes"."""
    if what == "sizes" and any(a.lines is not None for a in layouts):
        raise Error("a line segment has two ends, and no size to keep")
    hidden = {"labels": 4, "sizes": 2, "boxes": 0}[what]  # how many of x, y, w, h
    return [a.with_shapes(np.where(np.arange(4) < hidden, np.nan, a.shapes)) for a in layouts]


def on_page(a: Layout, schema: Schema) -> Layout:
    """The request, with the sides of its page that it leaves open taken from the shape of the commonest page."""
    width, height = schema.pages[1]
    if a.width > 0:  # an open side is NaN, which fails every comparison
        return a if a.height > 0 else replace(a, height=a.width / width * height)
    if a.height > 0:
        return replace(a, width=a.height / height * width)
    return replace(a, width=width, height=height)


def asks(a: Layout) -> bool:
    """Does a request give anything beyond its page and its number of elements?"""
    return any(a.labels) or bool(a.relations) or not np.isnan(a.shapes).all()


Requests = int | Layout | Sequence[Layout]


def check_requests(requests: Requests, schema: Schema, rough: bool = False, conditioned: bool = True) -> list[Layout]:
    """Give every request an id, or name the first that cannot be met, and why. A number asks for empty ones."""
    if isinstance(requests, int):
        requests = [Layout([])] * requests
    ready: dict[Layout, Layout] = {}  # a request that is made many times is checked once
    asked = []
    for number, a in enumerate([requests] if isinstance(requests, Layout) else requests, 1):
        if a not in ready:
            with at(f"{a.origin}request {a.id or number}"):
                ready[a] = check_request(a, schema, rough, conditioned)
        asked.append(replace(ready[a], id=a.id or str(number)))
    if not asked:
        raise Error("ask for at least one layout")
    return asked


def check_request(a: Layout, schema: Schema, rough: bool, conditioned: bool) -> Layout:
    """Refuse what no draw of this model could meet. Returns the request, with a page if it gives any pixels."""
    if len(a) > schema.slots:
        raise Error(f"{len(a)} elements; this model's limit is {schema.slots}")
    if asks(a) and not conditioned:
        raise Error("this model was trained with --conditions 0, so it cannot be given elements")
    if asks(a) and (a.lines is not None) != schema.lines:
        raise Error(f"this model was trained on {'line segments' if schema.lines else 'boxes'}")
    find(filter(None, a.labels), schema.labels)  # it refuses unknown labels
    if not np.isnan(np.append(a.shapes, a.page)).all():  # with no pixels at all, the model chooses the page too
        a = on_page(a, schema)
    if rough and not np.isfinite(a.shapes).all():
        raise Error("to be tidied, every box must be there, however roughly")
    if rough or a.lines is not None:  # a rough box may be anywhere
        return a

    # Each box must fit its page, though a background may bleed a little. What is left open counts as small as can be.
    least = np.nan_to_num(a.boxes / a.page, nan=1e-9)
    unfit = np.any(faults(least, False, margin=0.02), 0)
    if unfit.any():
        box = f"box {unfit.argmax() + 1}, {a.boxes[unfit][0].tolist()},".replace("nan", "null")
        raise Error(f"{box} is empty, or does not fit on a page of {a.width:g} x {a.height:g}")
    # Even boxes that each fit may not fit together, if the model has learned that boxes keep apart. The margin
    # is for the rare real page whose boxes do overlap: a file of real pages must be a valid request.
    area = least[:, 2] @ least[:, 3]
    if area > 1.5 and schema.collisions[0] == 0 and np.isnan(a.boxes).any():
        raise Error(f"its boxes need {area:.0%} of the page, and this model's boxes do not overlap")
    return a


def add_request_flags(parser: argparse.ArgumentParser) -> None:
    """The flags by which the diffusion models are asked for something."""
    add = parser.add_argument
    kept = "keep only this much of --given; boxes: add the rest of the page; rough: tidy them"
    add("--keep", choices=["labels", "sizes", "boxes", "rough"], help=kept)
    add("--roughness", type=between(1e-4, 1.0), help="edges are off by about this share of the page (default: 0.01)")
    add("--labels", help='the elements to place, like "title,text,text,figure"')
    add("--page", type=page_size, help="the page's width and height, like 595x842")
    add("--elements", type=between(1, MAX_ELEMENTS), help="exactly this many elements")


def read_requests(args: argparse.Namespace) -> tuple[list[Layout], bool, float]:
    """What those flags ask for: (the requests, whether elements may be added to them, their roughness)."""
    if args.roughness and args.keep != "rough":
        raise Error("--roughness goes with --keep rough")
    if (args.keep and not args.given) or (args.given and args.labels is not None):
        raise Error("--keep goes with --given FILE, and --labels goes without it")
    labels = [label.strip() for label in (args.labels or "").split(",") if label.strip()]
    if args.labels is not None and not labels:
        raise Error('--labels is empty; write it like "title,text,text,figure"')

    # The command line by itself is one record. From here on, it and a file's records are treated alike.
    records = read(args.given, request=True) if args.given else [Layout(labels)]
    if args.keep in ("labels", "sizes"):
        records = keep(records, args.keep)
    if others := {fold(p) for a in records for _, p, _ in a.relations} - set(RELATIONS):
        say(f"Relations are checked only if they are {', '.join(RELATIONS)}; so not: {', '.join(sorted(others))}")
    requests = []
    for a in records:
        if args.page:  # what was given keeps its place on the new page
            scale = np.nan_to_num(np.tile(args.page, 2) / a.page, nan=1)
            a = a.with_shapes(a.shapes * scale, width=args.page[0], height=args.page[1])
        if args.elements:
            if len(a) > args.elements:
                raise Error(f"{a.origin}request {a.id or 1}: it has {len(a)} elements, more than --elements")
            a = extended(a, args.elements)
        requests.append(a)
    check_scale(requests, args.given)
    copies = args.n or (1 if args.given else 12)
    requests = [a for a in requests for _ in range(copies)]
    # A request gets exactly the elements that it lists, unless it lists none or asks for the rest of its page.
    free = not labels and not args.given
    complete = (free or args.keep == "boxes") and not args.elements
    return requests, complete, (args.roughness or 0.01) if args.keep == "rough" else 0.0


def page_size(text: str) -> list[float]:
    """An argparse type: 595x842."""
    width, height = map(between(1e-3, 1e9), text.lower().split("x"))
    return [width, height]


# ---- 7. Pictures -----------------------------------------------------------------------------------------------------


@contextmanager
def figure(path: str | Path | None, width: float, height: float) -> Iterator["Figure"]:
    """A figure that needs no display and leaves pyplot alone; it is saved on the way out. Sizes are in inches."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.font_manager import fontManager

    # matplotlib's own font has no Chinese or Japanese, so fall back on one that the machine has.
    wide = {f.name for f in fontManager.ttflist} & {"Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei"}
    style: Any = {"text.parse_math": False, "font.family": ["DejaVu Sans", *sorted(wide)], "font.size": 9}
    with matplotlib.rc_context(style), warnings.catch_warnings():  # no maths: a "$" in a label is a "$"
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")  # no font for a label's script
        fig = Figure((width, height), dpi=100)
        yield fig
        buffer = io.BytesIO()
        fig.savefig(buffer, format="png", bbox_inches="tight")
    vars(fig)["_repr_png_"] = buffer.getvalue  # what Jupyter shows, if this is a cell's last value
    if path:
        write_bytes(path, buffer.getvalue())


def draw_page(ax: "Axes", a: Layout, frame: np.ndarray, colours: dict[str, Any], named: bool) -> None:
    """One layout, in a `frame` of x, y, w, h. What a model was given whole is black, and a box also hatched."""
    from matplotlib.collections import PolyCollection
    from matplotlib.patches import Rectangle

    x, y, w, h = frame
    ax.add_artist(Rectangle((x, y), w, h, fill=False, color="0.6", linewidth=0.7))
    x0, y0, x1, y1 = corners(flatten([a])[0]).T
    points = [(x0, y0), (x1, y1)]  # a segment is a polygon of two points, and a box one of four
    if a.lines is None:
        points = [(x0, y0), (x1, y0), (x1, y1), (x0, y1)]
    polygons: Any = np.transpose(points, (2, 0, 1)) * (w, h) + (x, y)  # (n, points, 2)
    edge = np.reshape([colours[fold(name)] for name in a.labels], (-1, 4))  # red, green, blue and opacity
    ax.add_collection(PolyCollection(polygons, facecolors=edge * (1, 1, 1, 0.3), edgecolors=edge))
    ax.add_collection(PolyCollection(polygons[list(a.given)], facecolors="none", edgecolors="k", hatch="///"))
    if named:
        for name, (x, y) in zip(numbered(a.labels), polygons[:, 0] + 0.01, strict=True):
            ax.text(x, y, name, size=7, va="top", bbox={"fc": "w", "lw": 0, "pad": 0.5})


def draw(
    layouts: Layout | Sequence[Layout] | Mapping[str, Sequence[Layout]],
    path: str | Path | None = None,
    labels: Sequence[str] = (),
    columns: int = 6,
    captions: Sequence[str] = (),
    named: bool = False,
) -> "Figure":
    """Draw one layout, a grid of them, or several titled grids one under another.

    `labels` fixes the classes' colours, `captions` go under the pages, and `named` writes each box's label on it.
    """
    from matplotlib import colormaps
    from matplotlib.patches import Patch

    if not isinstance(layouts, Mapping):
        layouts = {"": [layouts] if isinstance(layouts, Layout) else layouts}
    pages = [a for grid in layouts.values() for a in grid]
    if not pages or any(None in a.labels or not a.page.min() > 0 for a in pages):
        raise Error("to be drawn, a layout needs its page and every label: draw a request's results instead")
    # A class has one colour in every picture that is given the same `labels`.
    used = {fold(name): name for a in pages for name in a.labels}
    classes = dict.fromkeys([*map(fold, labels), *sorted(used)])
    palette = [*colormaps["tab10"](range(10)), *colormaps["tab20b"](range(20))]
    colours = dict(zip(classes, itertools.cycle(palette)))

    # All pages share one pair of axes, which is far faster than one each. Its unit is the longer side of a page.
    sizes = {a: a.page[:2] / a.page.max() for a in pages}
    gap = 0.08, 0.22 if captions else 0.08
    cell = np.max(list(sizes.values()), 0).clip(0.5) + gap
    right = cell[0] * min(columns, max(map(len, layouts.values())))
    caption, top = iter(captions), 0.0
    with figure(path, 1, 1) as fig:
        ax = fig.add_axes((0, 0, 1, 1))
        for title, grid in layouts.items():
            title = title.encode(errors="surrogateescape").decode(errors="replace")  # a file's name is any bytes
            title = textwrap.fill(title, max(30, int(22 * right)), max_lines=4)
            ax.text(0, top + 0.02, title, size=10, weight="bold", va="top")
            top += 0.06 + 0.11 * len(title.splitlines())
            for i, a in enumerate(grid):
                x, y = cell * (i % columns, i // columns) + (0, top)
                draw_page(ax, a, np.append((x, y), sizes[a]), colours, named)
                ax.text(x, y + sizes[a][1] + 0.02, next(caption, ""), size=7, va="top")
            top += cell[1] * math.ceil(len(grid) / columns)
        # Only now is the height known. As on a page, y runs downwards.
        ax.set(xlim=(-0.02, right), ylim=(top, 0))
        ax.set_axis_off()
        fig.set_size_inches(1.7 * right, 1.7 * top)
        if pages[0].lines is None and not named:  # a legend, of as many classes as there are colours
            keys = [key for key in classes if key in used][: len(palette)]
            patches = [Patch(color=colours[key], alpha=0.6) for key in keys]
            names = [used[key][:20] for key in keys]
            fig.legend(patches, names, loc="upper left", bbox_to_anchor=(0, 0), ncols=int(right) + 1, frameon=False)
    return fig


def draw_walk(noisy: list[Layout], guesses: list[Layout], path: Path, labels: Sequence[str]) -> None:
    """One diffusion sample at eight of its steps, as in Figure 3 of the Dolfin paper."""
    steps = np.linspace(0, len(noisy) - 1, 8).astype(int)
    walk = {"The noisy layout": [noisy[i] for i in steps], "The guess at the end": [guesses[i] for i in steps]}
    draw(walk, path, labels, 8, [f"after step {i + 1}" for i in steps])


def draw_losses(losses: np.ndarray, history: Sequence[Sequence[float]], path: Path) -> None:
    """A run's loss at every step, and from `history` (step, mean loss, held-out loss) at every report."""
    with figure(path, 6, 3.6) as fig:
        ax = fig.add_subplot(xlabel="step", ylabel="loss")
        # One step's loss is mostly luck, so a long run is drawn as 200 means.
        groups = np.array_split(losses, min(len(losses), 200))
        ends = np.cumsum([len(group) for group in groups])
        ax.plot(ends, [group.mean() for group in groups], label="training")
        steps, _, held_out = np.transpose(history)  # NaN, and so not drawn, if nothing is held out
        ax.plot(steps, held_out, "o", label="held-out (averaged weights)")
        ax.legend()


def image_size(layout: Layout, side: int) -> list[int]:
    """The width and height of a layout's picture, at about `side` pixels. Image models want multiples of 8."""
    scale = side / layout.page.max()
    return [8 * max(1, round(length * scale / 8)) for length in (layout.width, layout.height)]


def render(layout: Layout, side: int = 512) -> np.ndarray:
    """Line segments as (height, width, 3) bytes, white on black and one pixel wide, as ControlNet takes them."""
    start, end = np.hsplit(layout.lines / layout.page, 2)
    points = np.linspace(start, end, 2 * side).reshape(-1, 2)  # along each segment, under a pixel apart
    points = np.where(abs(points - 0.5) < 0.5 + ROUNDING, points.clip(0, 1), points)  # still on the frame
    hits, _ = np.histogramdd(points, image_size(layout, side), [(0, 1), (0, 1)])  # (width, height) points in each pixel
    return np.dstack([hits.T > 0] * 3) * np.uint8(255)


def write_samples(
    out: Path, results: Iterable[Layout], schema: Schema | None, real: Sequence[Layout] = ()
) -> list[Layout]:
    """Gather results into samples.jsonl and, given their schema, draw them. Ctrl-C keeps those that are finished."""
    samples: list[Layout] = []
    try:
        samples += results
    finally:
        if samples:
            write(out / "samples.jsonl", samples)
            say(f"Wrote {len(samples):,} layouts to {out / 'samples.jsonl'}")
            with optional():
                for earlier in [out / "samples.png", *out.glob("controlnet/[0-9][0-9][0-9][0-9][0-9]*.png")]:
                    earlier.unlink(missing_ok=True)  # they show other samples
                if schema:
                    draw_samples(out, samples, schema, real)
    return samples


def draw_samples(out: Path, samples: list[Layout], schema: Schema, real: Sequence[Layout]) -> None:
    """samples.png, of the first samples and any `real` layouts; and for segments, an image of each for ControlNet."""
    from matplotlib.image import imsave

    shown: dict[str, Sequence[Layout]] = {f"Generated, from {schema.name}": samples[:12]}
    if real:
        shown["Training data"] = real
    draw(shown, out / "samples.png", schema.labels)
    if schema.lines:
        (out / "controlnet").mkdir(exist_ok=True)
        for i, layout in enumerate(samples, 1):
            imsave(out / "controlnet" / f"{i:05}.png", render(layout))


# ---- 8. Errands: messages, flags, devices, folders and checkpoints ---------------------------------------------------
# What the three models' commands would otherwise each spell out. None of it bears on a method.

FORMAT = 2  # of checkpoints
RANK = int(os.environ.get("RANK", 0))  # under torchrun, which process this is; only the first prints and writes
PROCESSES = int(os.environ.get("WORLD_SIZE", 1))
CPU_BFLOAT16 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu.get_capabilities()["avx512_bf16"]


def say(text: str, stream: Any = None) -> None:
    """Print, from the first process only. A pipe or terminal that has closed is no reason to lose work."""
    stream = stream or sys.stdout
    if RANK == 0:
        try:
            print(text, file=stream, flush=True)
        except OSError:  # from now on, print into nothing
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def note(text: str) -> None:
    """`say`, to the error stream: for what is not a result."""
    say(text, sys.stderr)


@contextmanager
def optional() -> Iterator[None]:
    """For pictures: one that cannot be written, perhaps because a viewer holds it, costs only a note."""
    try:
        yield
    except (Error, OSError) as e:
        note(f"warning: {e}")


def time_left(seconds: float, done: float) -> str:
    """The time that remains, if the share `done` took this many seconds."""
    left = max(0, round(seconds / done - seconds))
    return f"{left // 60}:{left % 60:02} left"


def in_parts(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    """The items, `size` at a time, with a line of progress whenever five seconds have passed."""
    start = shown = time.monotonic()
    for i in range(0, len(items), size):
        if i and time.monotonic() > shown + 5:
            shown = time.monotonic()
            note(f"{i:,} of {len(items):,} layouts, {time_left(shown - start, i / len(items))}")
        yield items[i : i + size]


@contextmanager
def interruptions() -> Iterator[list[int]]:
    """Inside, Ctrl-C, a kill or a closed terminal only lands in the list, so that a loop can stop when it is safe.

    Python's own KeyboardInterrupt can strike anywhere: even between two weights of one step, and so spoil a resume.
    """
    seen: list[int] = []
    signals = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        signals.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():  # Python lets no other thread catch them
        signals = []
    before = {s: signal.signal(s, lambda number, _: seen.append(number)) for s in signals}
    try:
        yield seen
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def run_command(command: Callable[[], None]) -> None:
    """Run a command so that what the user can mend ends as one line and an exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # print any label on any console
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command()
    except (Error, OSError) as e:
        sys.exit(f"error: {e}")
    except (MemoryError, RuntimeError) as e:
        # On a CPU, torch reports it as a plain RuntimeError.
        if isinstance(e, RuntimeError) and not re.search("(out of|allocate|enough) memory", str(e)):
            raise
        sys.exit("error: out of memory. Lower --batch, --slots, --width or --layers; to sample, -n")
    except KeyboardInterrupt as e:  # a training loop raises its own, which says how to resume
        note(str(e) or "Stopped.")
        sys.exit(130)  # what a shell expects of Ctrl-C


def setting(default: T, help: str, *allowed: object) -> T:
    """A field of a model's Config, and so a flag. `allowed` is the lowest and highest number, or the choices."""
    return field(default=default, metadata={"help": help, "allowed": allowed})


def flag(name: str) -> str:
    """box_scale is set by --box-scale."""
    return "--" + name.replace("_", "-")


def check_settings(cfg: Any) -> None:
    """Hold a Config to the ranges and choices that its fields state."""
    for f in fields(cfg):
        value, allowed = getattr(cfg, f.name), f.metadata.get("allowed")
        if allowed and isinstance(f.default, str):
            if value not in allowed:
                raise Error(f"{flag(f.name)} must be one of {', '.join(allowed)}, not {value!r}")
        elif allowed and not allowed[0] <= value <= allowed[1]:  # NaN fails this too
            raise Error(f"{flag(f.name)} must be from {allowed[0]:,} to {allowed[1]:,}, not {value}")
    if cfg.width % cfg.heads:
        raise Error(f"--width ({cfg.width}) must be a multiple of --heads ({cfg.heads})")
    if cfg.steps and cfg.minutes:
        raise Error("give --steps or --minutes, not both")


def between(low: float, high: float) -> Callable[[str], Any]:
    """An argparse type: a number in a range, whole if the bounds are."""

    def number(text: str) -> float:
        value = type(low)(text)
        if not low <= value <= high:
            raise argparse.ArgumentTypeError(f"must be from {low:,} to {high:,}")
        return value

    return number


def parser(doc: str | None) -> argparse.ArgumentParser:
    """A parser whose --help opens with a file's docstring, line for line."""
    return argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)


def flags(doc: str | None, config: type, sampling: Sequence[str] = ()) -> argparse.ArgumentParser:
    """The flags that every model has for training or, given the names of its `sampling` settings, for sampling."""
    made = parser(doc)
    add = made.add_argument
    if sampling:
        made.prog += " sample"
        add("--checkpoint", type=Path, help="a run's model.pt (default: the pretrained weights)")
        add("--given", type=Path, help="a layout file of requests: see docs/usage.md")
        add("-n", type=between(1, 1_000_000), help="how many layouts; with --given, for each of its records")
        add("--seed", type=between(0, 2**31), default=0, help="another seed gives other layouts")
        add("--no-pictures", dest="pictures", action="store_false", help="write samples.jsonl only")
    else:
        add("--dataset", help=f"a file, a folder, or one of: {', '.join([*BUILT_IN, *NAMED])}")
        add("--preset", choices=["fast", "paper"], default="fast", help="paper: the paper's own settings")
        add("--init", type=Path, help="start from this checkpoint's weights and settings")
        add("--resume", action="store_true", help="continue the run in --out, or else the latest on this --dataset")
        add("--compile", action="store_true", help="torch.compile the network: for long runs on a GPU")
    add("--out", type=Path, help="folder for the results (default: a new one under runs/)")
    add("--device", help="cpu, cuda or mps (default: cuda if it works, or else cpu)")
    # These flags default to None, so that `settings` can tell what was typed from what a preset or checkpoint says.
    for f in fields(config):
        if f.name in sampling or not sampling:
            kind: Any = {"action": argparse.BooleanOptionalAction} if f.type is bool else {"type": type(f.default)}
            default = "the checkpoint's" if sampling else f.default
            add(flag(f.name), help=f"{f.metadata.get('help', '')} (default: {default})", **kind)
    return made


def preset(name: str, paper: dict[str, Any]) -> dict[str, Any]:
    """The settings that a preset changes."""
    if name not in ("fast", "paper"):
        raise Error(f"the preset must be fast or paper, not {name!r}")
    return paper if name == "paper" else {}


def settings(args: argparse.Namespace, config: type) -> dict[str, Any]:
    """The fields of a Config that were set on the command line."""
    names = {f.name for f in fields(config)}
    return {name: value for name, value in vars(args).items() if name in names and value is not None}


def pick_device(name: str | None = None) -> torch.device:
    """The device of that name; by default a CUDA card, if this build of torch can really use it, or else the CPU."""
    wanted = name or ("cuda" if torch.cuda.device_count() else "cpu")
    try:  # under torchrun, each process has a card of its own
        device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if wanted == "cuda" else wanted)
        (torch.ones(1, device=device) + 1).item()  # a card that is too old is counted, and fails at its first sum
        return device
    except (RuntimeError, AssertionError, ImportError) as e:
        reason = str(e).strip().splitlines()[0][:200]
    if name:  # the user chose it, so do not run for hours on something else
        raise Error(f"--device {name} is not available: {reason}")
    note(f"Using the CPU, because the GPU does not work with this build of torch: {reason}")
    return torch.device("cpu")


def fast_bfloat16(device: torch.device) -> bool:
    """Does this device multiply bfloat16 in hardware? Where it is emulated, it is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8  # Ampere and later
    return device.type == "cpu" and CPU_BFLOAT16


def run_name(model: str, source: str | Path) -> str:
    """dolfin and my-pages.jsonl give dolfin-my_pages: a hyphen would pass for the start of a run's number."""
    return f"{model}-{Path(source).stem.lower().replace('-', '_')}"


def latest_folder(name: str) -> Path:
    """Of runs/NAME, runs/NAME-2, ..., the one whose checkpoint was saved last."""
    pattern = rf"{re.escape(name)}(-\d+)?"
    saved = [f for f in Path("runs").glob("*/model.pt") if re.fullmatch(pattern, f.parent.name)]
    return max(saved, key=os.path.getmtime).parent if saved else Path("runs", name)


def check_out(out: Path | None, source: object, writes: Sequence[str] = ("samples.jsonl", "metrics.json")) -> None:
    """Before any work: refuse a folder for results that holds a run, or where they would harm what is read."""
    if out is None:
        return
    target = out.resolve()
    if isinstance(source, str | Path) and str(source).lower() not in BUILT_IN:
        # A folder is read whole, so nothing may land in it. A file is in danger only from one that the command
        # `writes`, in any letter case: many disks do not tell those apart.
        path = locate(source).resolve()
        inside = target == path or (target.is_relative_to(path) and path != Path.cwd())
        if inside or fold(str(path)) in {fold(str(target / name)) for name in writes}:
            raise Error(f"the results could replace, or land among, the data in {source}: choose another --out")
    if (out / "model.pt").exists():
        raise Error(f"{out} already holds a run: continue it with --resume, or choose another --out")
    # The folder is made only when there is something to write. Find out now if that will fail.
    existing = next(folder for folder in [target, *target.parents] if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise Error(f"--out needs a folder that can be written, and {existing} is a file or is read-only")


def out_folder(out: Path | None, name: str) -> Path:
    """`out`, or else the first free one of runs/NAME, runs/NAME-2, ... It is made at once, so no two can share it."""
    if out or RANK > 0:  # under torchrun the other processes write nothing, and so claim nothing
        return out or Path("runs", name)
    for number in itertools.count(1):
        folder = Path("runs", f"{name}-{number}" if number > 1 else name)
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """A run's model.pt, or its folder's. It is a dict of plain values and tensors:

    format, model      a number, and the name of the file that wrote it
    config, schema     the fields of its Config and its Schema, which rebuild the network
    weights            their running average, which is what samples
    training           all that resumes the run: the raw weights, the optimisers, the losses. An export has none
    """
    path = Path(path).expanduser()
    path = path / "model.pt" if path.is_dir() else path
    if not path.is_file():
        raise Error(f"{path}: no such checkpoint; train one, or name one (the repository has some in pretrained/)")
    saved = load_tensors(path)
    if not isinstance(saved, dict) or not {"format", "model", "config", "schema", "weights"} <= saved.keys():
        raise Error(f"{path} is not a checkpoint of this project")
    if saved["format"] not in range(1, FORMAT + 1):
        raise Error(f"{path} has format {saved['format']}, and this version reads up to format {FORMAT}: update it")
    # Linux's allocator hands back, and faults in again, any block larger than it has yet seen freed. So free a large
    # one: sampling on a CPU is then about 1.5 times as fast.
    torch.empty(30_000_000, dtype=torch.uint8)
    # From format 1. Each model fills in the settings that it lacks.
    if saved["format"] == 1:
        saved["config"].pop("sized_noise", None)  # a sampler's setting that --late-noise replaces
    if saved["format"] == 1 and "training" in saved:  # it kept the loss only at each report
        state = saved["training"]
        state["losses"] = []
        for step, loss, _ in state["history"]:
            state["losses"] += [loss] * (step - len(state["losses"]))
    return saved


def save_run(out: Path | None, saved: dict[str, Any], dataset: Dataset, done: float) -> None:
    """Write a run's checkpoint, and then report on it: in that order, so that no report can lose the work.

    `saved["training"]` is all that resumes the run, and `done` is the share of it so far. With no folder, only report.
    """
    state = saved["training"]
    step, loss, held_out = state["history"][-1]
    if not all(p.isfinite().all() for p in state["network"].values()):  # the last good checkpoint stays
        raise Error(f"the weights became NaN by step {step:,}, and were not saved: try a lower --lr")
    if out:
        if step == 1:  # another run may have taken the folder since this one began
            check_out(out, None)
        state.update(data=dataset.fingerprint, source=dataset.source, processes=PROCESSES)
        save_tensors(out / "model.pt", saved | {"format": FORMAT})
        with optional():
            draw_losses(state["losses"].numpy(), state["history"], out / "loss.png")
    speed = step * saved["config"]["batch"] * PROCESSES / state["seconds"]
    losses = f"loss {loss:.4f}  held-out {held_out:.4f}".replace("nan", "n/a")
    say(f"step {step:6,}  {min(done, 1):4.0%}  {losses}  {speed:6,.0f} layouts/s  {time_left(state['seconds'], done)}")


def copy_weights(own: dict[str, Tensor], theirs: dict[str, Tensor], tables: tuple[str, ...]) -> None:
    """For --init. The `tables` have a row for each class, word or length, and so may have grown or shrunk."""
    for name, weight in own.items():
        fixed = slice(1 if name.startswith(tables) else 0, None)  # the axes that must agree
        if name not in theirs or weight.shape[fixed] != theirs[name].shape[fixed]:
            raise Error(f"--init: the weights '{name}' do not fit; leave out the flags that change the network")
        weight[: len(theirs[name])] = theirs[name][: len(weight)]  # any further rows stay as they were drawn


@contextmanager
def rebuilding(saved: dict[str, Any], name: str) -> Iterator[None]:
    """Around the rebuilding of a model: its throwaway first weights leave the caller's random numbers alone."""
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except (TypeError, RuntimeError):  # a setting that its Config lacks, or weights of other names or shapes
        raise Error(f"that checkpoint, written by {saved['model']}.py, does not fit the network in {name}.py") from None
    if saved["model"] != name:
        note(f"These weights are {saved['model']}.py's, and suit {name}.py only as far as its method is the same")


def resume(
    out: Path, name: str, args: argparse.Namespace, cfg: dict[str, Any], asked: dict[str, Any], *limits: Any
) -> tuple[Dataset, dict[str, Any]]:
    """The data and the state of a run. It goes on only as it was begun: the same file, settings, data and processes."""
    saved = read_checkpoint(out)
    state = saved.get("training")
    if not state or saved["model"] != name or args.init:
        raise Error(f"--resume needs a run of {name}.py, and no --init. To start from weights only, use --init alone")
    for key, value in asked.items():  # the same flags may be typed again, but no others
        if value != cfg[key]:
            raise Error(f"that run has {flag(key)} {cfg[key]}, not {value}; resume it as it was begun, or use --init")
    if state.get("processes", PROCESSES) != PROCESSES:
        raise Error(f"that run had {state['processes']} processes, and its total batch would change with {PROCESSES}")
    source = args.dataset or state["source"]
    if not source:
        raise Error("that run was trained on a list of layouts: name a file of them with --dataset")
    dataset = load(source, saved["schema"]["slots"], *limits)  # with a model's other `limits`, as when it began
    same = state["data"] == dataset.fingerprint
    if not same and saved["format"] == 1 and dataset.source == state["source"]:
        # Format 1 dropped the boxes that are now trimmed, and split copies. If the file has either, it may be the same.
        _, overhanging = faults(flatten(dataset.raw)[0], dataset.schema.lines)
        same = overhanging.any() or len(set(map(signature, dataset.raw))) < len(dataset.raw)
    if not same:
        raise Error(f"{source} is not the data that the run was trained on; to start from its weights, use --init")
    say(dataset.report)
    return dataset, state


def main() -> None:
    """Show what a data set holds, and write it out in the layout format: whole, and split as for training."""
    command = parser(__doc__)
    command.add_argument("dataset", help=f"a file, a folder, or one of: {', '.join([*BUILT_IN, *NAMED])}")
    command.add_argument("--out", type=Path, help="folder for the results (default: a new one under runs/)")
    args = command.parse_args()
    files = ["layouts.jsonl", "splits/train.jsonl", "splits/val.jsonl", "splits/test.jsonl"]
    check_out(args.out, args.dataset, [*files, "splits"])
    # Our own splits/ always has layouts.jsonl beside it. Any other is the user's.
    if args.out and (args.out / "splits").exists() and not (args.out / "layouts.jsonl").exists():
        raise Error(f"{args.out} has a splits/ that this command did not write: choose another --out")

    dataset = load(args.dataset)
    schema, raw = dataset.schema, dataset.raw
    out = out_folder(args.out, run_name("data", args.dataset))
    for name, part in zip(files, [raw, dataset.train, dataset.val, dataset.test], strict=True):
        if part:
            write(out / name, part)
        else:  # leave no split of an earlier set among this one's
            (out / name).unlink(missing_ok=True)
    shown = [a for a in raw if len(a)][:24]
    draw({schema.name: shown}, out / "layouts.png", schema.labels, columns=8)

    counts = Counter(fold(label) for a in raw for label in a.labels)
    classes = ", ".join(f"{label} {counts[fold(label)]:,}" for label in schema.labels)
    say(dataset.report + "\n" + textwrap.fill(f"Classes: {classes}", 100))
    if relations := sum(len(a.relations) for a in raw):
        say(f"Relations: {relations:,}, of {len(schema.predicates)} kinds")
    say(f"Wrote to {out}: layouts.jsonl, all {len(raw):,} as they were read; splits/; and layouts.png")


if __name__ == "__main__":
    run_command(main)
