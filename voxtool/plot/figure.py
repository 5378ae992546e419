"""The picture of a result: each level's voxels from above, and each rulebook's pairs per kernel offset."""

from math import ceil
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LinearSegmentedColormap, LogNorm, to_rgba
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator

from voxtool.core.errors import DataError
from voxtool.core.geometry import Shape
from voxtool.core.limits import format_shape
from voxtool.core.results import Cells, Result
from voxtool.ops.rulebook import Network, Rulebook

_COLUMNS = 5
_PANEL_INCHES = 2.5
_MAPS_HEIGHT, _BARS_HEIGHT = 1.25, 0.55
_PIXELS = 200
"""The most along a map's side, which is fewer than the image gives it, so that no voxel is lost."""
_MOST_PANELS = 100
_LONGEST_TITLE = 34
_SHADES = LinearSegmentedColormap.from_list("density", ["#58b0c4", "#1f5f8b", "#0b1030"])
_LABEL_COLOURS = colormaps["tab20"]([*range(0, 14, 2), 16, 18, *range(1, 14, 2), 17, 19])
"""The strong shades before the pale ones, and no grey."""
_OTHER_LABELS = "#909090"


class _Map(NamedTuple):
    name: str
    cells: np.ndarray
    """Without the batch column."""
    shape: Shape
    labels: np.ndarray | None = None


def draw(result: Result, title: str) -> Any:
    """A figure of a network, a rulebook or any result with coordinates."""
    books = _distinct_rulebooks(result)
    maps = _maps(result, books)
    if len(books) > _MOST_PANELS:
        raise DataError(f"{len(books):,} rulebooks do not fit in a picture.", "Plot one: FILE::/layers/NAME.")
    columns = min(_COLUMNS, max(len(maps), len(books), 2))
    map_rows, bar_rows = ceil(len(maps) / columns), ceil(len(books) / columns)
    heights = [_MAPS_HEIGHT] * map_rows + [_BARS_HEIGHT] * bar_rows
    figure = Figure(
        (_PANEL_INCHES * columns, _PANEL_INCHES * sum(heights) + 0.5),
        120,
        layout=ConstrainedLayoutEngine(h_pad=0.08),
    )
    grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
    frames = getattr(result, "batch_size", None) or 1
    overlaid = f", {frames:,} frames overlaid" if frames > 1 else ""
    legend = (
        "darker is denser"
        if maps[0].labels is None
        else "coloured by label"
        if len(maps) == 1
        else "by label, then darker is denser"
    )
    figure.suptitle(
        f"{_label(title, 2 * _LONGEST_TITLE)}{overlaid}: voxels from above ({legend})", fontsize=11
    )
    axes = getattr(result, "axes", None) or result.attrs.get("axes")
    view = _view(maps[0].shape, axes if axes in ("zyx", "xyz") else None)
    if result.attrs.get("cylindrical"):
        view = [(axis, {"x": "radius", "y": "angle"}.get(name, name)) for axis, name in view]
    for number, level in enumerate(maps):
        _draw_map(figure.add_subplot(grid[number] if len(maps) > 1 else grid[0, :]), level, view)
    for number, (name, book) in enumerate(books.items()):
        place = grid[map_rows * columns + number] if len(books) > 1 else grid[-1, :]
        _draw_pairs(figure.add_subplot(place), name, book)
    return figure


def _label(text: str, longest: int = _LONGEST_TITLE) -> str:
    text = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def _distinct_rulebooks(result: Result) -> dict[str, Rulebook]:
    """By the names of the layers that share each. An inverse has the counts of its forward layer."""
    if not isinstance(result, Network):
        return {result.mode: result} if isinstance(result, Rulebook) else {}
    groups: list[tuple[list[str], Rulebook]] = []
    for name, book in result.layers.items():
        if book.mode != "inverse":
            names = next((names for names, other in groups if _same(book, other)), None)
            if names is None:
                groups.append((names := [], book))
            names.append(name)
    return {", ".join(names): book for names, book in groups}


def _same(book: Rulebook, other: Rulebook) -> bool:
    fields = ("geometry", "spatial_shape", "out_shape", "num_pairs")
    alike = all(getattr(book, name) == getattr(other, name) for name in fields)
    return alike and np.array_equal(book.coords, other.coords)


def _maps(result: Result, books: dict[str, Rulebook]) -> list[_Map]:
    outputs = (getattr(result, "outputs", None) or {}).items()
    if sparse := [
        _maps(each, {})[0]._replace(name=name) for name, each in outputs if each.coords is not None
    ]:
        return sparse
    if not isinstance(result, Cells | Rulebook) or result.coords is None or not result.coords.shape[1]:
        raise DataError(f"This {result.kind} result has no voxels to draw.", "Plot one with coordinates.")
    if result.spatial_shape is None:
        return [_Map(result.kind, result.coords, getattr(result, "shape", ()))]
    maps = [
        _Map(
            "input" if books else result.kind,
            result.coords[:, 1:],
            result.spatial_shape,
            getattr(result, "labels", None),
        )
    ]
    for name, book in books.items():
        if book.mode != "submanifold":
            outputs = book.out_coords
            maps.append(_Map(f"after {name}" if len(books) > 1 else "output", outputs[:, 1:], book.out_shape))
    return maps


def _view(shape: Shape, axes: str | None) -> list[tuple[int, str]]:
    """The horizontal axis and, if there is another, the vertical, with their labels."""
    last = len(shape) - 1
    if last == 2 and axes:
        return [(axes.index(name), name) for name in "xy"]
    # With no names to go by, a scene's height is its thinnest end.
    numbers = (0, 1) if last == 2 and shape[2] < shape[0] else (last, last - 1)
    return [(number, f"axis {number}") for number in numbers if number >= 0]


def _draw_map(panel: Any, level: _Map, view: list[tuple[int, str]]) -> None:
    sizes = [max(level.shape[axis], 1) for axis, _ in view]
    cells_per_pixel = ceil(max(sizes) / _PIXELS)
    width, height = [*(ceil(size / cells_per_pixel) for size in sizes), 1][:2]
    pixels = level.cells[:, [axis for axis, _ in view]].astype(np.int64) // cells_per_pixel
    places = pixels @ np.array([1, width][: len(view)])
    if level.labels is None or not len(places):
        density = np.bincount(places, minlength=width * height).reshape(height, width)
        image = {
            "X": np.ma.masked_equal(density, 0),
            "cmap": _SHADES,
            "norm": LogNorm(1, max(density.max(), 2)),
        }
    else:
        image = {"X": _label_colours(panel, level, view, places, width * height).reshape(height, width, 4)}
    panel.imshow(
        **image,
        origin="lower",
        extent=(0, width * cells_per_pixel, 0, height * cells_per_pixel),
        aspect="equal" if max(width, height) <= 8 * min(width, height) else "auto",
        interpolation="nearest",
    )
    facts = f"{len(level.cells):,} voxels in {format_shape(level.shape)}"
    panel.set_title(f"{_label(level.name)}\n{facts}", fontsize=8)
    panel.locator_params(nbins=5, integer=True)
    panel.set_xlabel(view[0][1])
    panel.set_ylabel(view[-1][1])
    panel.yaxis.set_visible(len(view) > 1)


def _label_colours(
    panel: Any, level: _Map, view: list[tuple[int, str]], places: np.ndarray, pixels: int
) -> np.ndarray:
    """Each pixel in the colour of its highest voxel's label. The commonest labels get a colour each."""
    assert level.labels is not None
    labels, numbers, counts = np.unique(level.labels, return_inverse=True, return_counts=True)
    named = np.sort(np.argsort(-counts, kind="stable")[: len(_LABEL_COLOURS)])
    palette = np.tile(to_rgba(_OTHER_LABELS), (len(labels), 1))
    palette[named] = _LABEL_COLOURS[: len(named)]
    unseen = [axis for axis in range(len(level.shape)) if axis not in dict(view)]
    from_top = (
        np.argsort(level.cells[:, unseen[-1]], kind="stable")[::-1] if unseen else np.arange(len(places))
    )
    seen, highest = np.unique(places[from_top], return_index=True)
    image = np.zeros((pixels, 4))
    image[seen] = palette[numbers[from_top[highest]]]
    keys = [Patch(color=palette[number], label=str(labels[number])) for number in named]
    keys += [Patch(color=_OTHER_LABELS, label="others")] * (len(named) < len(labels))
    panel.legend(
        handles=keys,
        title="label",
        loc="upper left",
        bbox_to_anchor=(1, 1),
        ncols=1 + len(keys) // 12,
        fontsize=6,
        frameon=False,
        handlelength=1,
    )
    return image


def _draw_pairs(panel: Any, name: str, book: Rulebook) -> None:
    colour = "#2a788e" if book.mode == "submanifold" else "#c8702a"
    offsets = len(book.counter)
    if offsets <= 64:
        panel.bar(range(offsets), book.counter, color=colour)
    else:  # Bars would be thinner than a pixel.
        panel.stairs(book.counter, np.arange(offsets + 1) - 0.5, color=colour, fill=True)
    panel.set_title(
        f"{_label(name)}\n{book.num_pairs:,} pairs, kernel {format_shape(book.kernel)}", fontsize=8
    )
    panel.set(xlabel="kernel offset", ylabel="pairs", ylim=(0, max(1, 1.05 * book.counter.max())))
    panel.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    panel.yaxis.set_major_formatter(EngFormatter(sep=""))
    panel.spines[["top", "right"]].set_visible(False)
