"""Draws the example of docs/rulebooks.md: `python docs/images/rulebook.py`, with the `plot` extra."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import voxtool

COORDS = [[0, 0, 1], [0, 1, 1], [0, 1, 2], [0, 3, 3]]
SIDE, KERNEL = 4, 3
FOLLOWED = 1
"""The output row whose pairs are marked."""
VOXEL, MARK, ACCENT = "#cfe2f3", "#fde0b2", "#c85a00"


def cell(axes: Axes, row: int, column: int, text: object = "", colour: str = "white") -> None:
    axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, facecolor=colour, edgecolor="0.6"))
    axes.text(column, row, str(text), ha="center", va="center", fontsize=13)


def frame(axes: Axes, title: str, rows: int, columns: int) -> None:
    axes.set(xlim=(-0.6, columns - 0.4), ylim=(rows - 0.4, -0.6), aspect="equal", xticks=[], yticks=[])
    axes.set_title(title, fontsize=11)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)


def draw_voxels(axes: Axes) -> None:
    frame(axes, f"Voxels, by row number,\nand the kernel on row {FOLLOWED}", SIDE, SIDE)
    axes.set(xticks=range(SIDE), yticks=range(SIDE), xlabel="x", ylabel="y")
    for y, x in np.ndindex(SIDE, SIDE):
        cell(axes, y, x)
    for row, (_, y, x) in enumerate(COORDS):
        cell(axes, y, x, row, VOXEL)
    _, y, x = np.subtract(COORDS[FOLLOWED], KERNEL / 2)
    axes.add_patch(Rectangle((x, y), KERNEL, KERNEL, fill=False, edgecolor=ACCENT, linewidth=3))


def draw_kernel(axes: Axes, used: np.ndarray) -> None:
    frame(axes, "Kernel offsets", KERNEL, KERNEL)
    for offset, (y, x) in enumerate(np.ndindex(KERNEL, KERNEL)):
        cell(axes, y, x, offset, MARK if offset in used else "white")
    axes.add_patch(Rectangle((-0.5, -0.5), KERNEL, KERNEL, fill=False, edgecolor=ACCENT, linewidth=3))


def draw_pairs(axes: Axes, pairs: np.ndarray, marked: np.ndarray) -> None:
    frame(axes, f"The rulebook, a pair in each column.\nThose of output {FOLLOWED} are marked.", *pairs.shape)
    axes.set_yticks(range(3), ["offset", "input row", "output row"], fontsize=11)
    for (line, pair), value in np.ndenumerate(pairs):
        cell(axes, line, pair, value, MARK if marked[pair] else "white")


def main() -> None:
    pairs = voxtool.rulebook(COORDS, SIDE, kernel=KERNEL, subm=True, layout="paddle").rulebook
    marked = pairs[2] == FOLLOWED
    figure = Figure(figsize=(10, 2.9), layout="constrained")
    figure.get_layout_engine().set(wspace=0.08)
    voxels, kernel, table = figure.subplots(1, 3, width_ratios=[SIDE, KERNEL, pairs.shape[1]])
    draw_voxels(voxels)
    draw_kernel(kernel, pairs[0, marked])
    draw_pairs(table, pairs, marked)
    figure.savefig(Path(__file__).with_suffix(".png"), dpi=110)


if __name__ == "__main__":
    main()
