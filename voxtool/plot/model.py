"""The picture of a saved model: its operations in order, each at the level of its result."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from voxtool.networks.model import reads, writes
from voxtool.networks.model.saved import SavedModel


def draw_model(saved: SavedModel, title: str) -> Any:
    """A line joins each value to those that are made from it, so skips and residuals show."""
    model, figure = saved.model(saved.some_extents), Figure((10, 6), 120, layout="constrained")
    flow, widths = figure.subplots(2, 1, sharex=True, height_ratios=(2, 1))
    figure.suptitle(f"{title}: {len(model.operations):,} operations", fontsize=11)
    names = {level: f"{rows:,} voxels" for level, rows in saved.usual_rows.items()}
    heights: dict[int | None, int] = {level: row for row, level in enumerate([*names, None])}
    kinds = {"Input": [model.features]}
    for operation in model.operations:
        (result,) = writes(operation)
        kinds.setdefault(type(operation).__name__, []).append(result)
        for source in reads(operation):
            bend = -2 / (result.number - source.number + 4) * (result.number - source.number > 1)
            style = {"arrowstyle": "-", "color": "#909090", "connectionstyle": f"arc3,rad={bend}"}
            ends = [(each.number, heights[each.level]) for each in (result, source)]
            flow.annotate("", *ends, arrowprops=style, zorder=1)
    for kind, values in kinds.items():
        dots = flow.scatter(
            [v.number for v in values], [heights[v.level] for v in values], label=kind, zorder=2
        )
        rows = [each for each in values if each.level is not None]
        widths.bar([v.number for v in rows], [v.channels for v in rows], color=dots.get_facecolor()[0])
    labels = [*names.values(), *["dense"] * ("Densifying" in kinds)]
    flow.set_yticks(range(len(labels)), labels)
    flow.set(ylim=(len(labels) - 0.5, -0.5), ylabel="level, with the example's size")
    figure.legend(loc="outside lower center", ncols=len(kinds), frameon=False)
    widths.set(xlabel="operation", ylabel="channels")
    widths.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure
