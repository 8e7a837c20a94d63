"""Draws each program's gain. Imported only when asked for, as it needs matplotlib."""

from pathlib import Path

from matplotlib.figure import Figure

from .results import Results


def write_plot(results: Results, path: Path) -> None:
    counted = sorted(results.counted, key=lambda row: -row.gain)
    failed = [row for row in results.rows if row not in counted]
    figure = Figure(figsize=(8, 1.6 + 0.22 * len(results.rows)), dpi=130, layout="constrained")
    axes = figure.add_subplot()
    gains = [row.gain for row in counted]
    bars = axes.barh([row.title for row in counted + failed], gains + [0] * len(failed))
    labels = [f"{gain:.2f}x" for gain in gains] + ["no result"] * len(failed)
    axes.bar_label(bars, labels, padding=3, fontsize="small")
    axes.axvline(1, color="0.7", linewidth=1, zorder=0)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("time without enable() over time with it, in float32 with TF32 off")
    mean = f": geometric mean {results.mean_gain:.2f}x" if counted else ""
    machine = "{gpu}, torch {torch}{remarks}".format_map(results.environment)
    axes.set_title(f"Whole programs{mean}\n{machine}", parse_math=False)
    figure.savefig(path)
