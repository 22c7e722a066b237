"""Draw the metrics of one or more runs."""

import fnmatch
import math
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from errors import UserError
from files import iter_log, read_json

Curve = list[tuple[float, float]]  # (step, value)
Panels = dict[str, dict[str, Curve]]  # panel title -> line label -> curve

HELD_OUT_SUFFIX = ", held out"
BOOKKEEPING_METRIC = re.compile(r"(eval/)?(step|lr|time[/_].*|tokens_per_s|peak_memory_gb|prompts)")
MAX_COLUMNS = 3
MAX_POINTS_WITH_MARKERS = 30


def match_metrics(patterns: Sequence[str], names: Collection[str]) -> list[str]:
    """Return the `names` that match a glob pattern, in the order of `patterns`."""
    matches = []
    for pattern in patterns:
        matches += fnmatch.filter(names, pattern)
    return list(dict.fromkeys(matches))


def read_curves(directory: Path) -> dict[str, Curve]:
    """Return each metric of a run. The starting model's evaluation is at step 0."""
    path = directory / "metrics.jsonl"
    if not path.is_file():
        raise UserError(f"cannot read {path}. Is {directory} a run's output directory?")
    curves: dict[str, Curve] = {}
    for record in iter_log(path):
        for name, value in record.items():
            if isinstance(value, int | float):
                step = 0 if name.startswith("eval/start/") else record["step"]
                curves.setdefault(name.replace("eval/start/", "eval/"), []).append((step, float(value)))
    return curves


def plot_runs(folders: Sequence[Path], path: Path, metrics: Sequence[str] = ()) -> None:
    """Draw the runs in the output directories `folders` over each other, and save the image at `path`.

    Without `metrics`, this draws the runs' headline metrics, then every other metric that varies.
    """
    curves_by_run = {str(directory): read_curves(directory) for directory in folders}
    if metrics:
        panels = collect_named_panels(curves_by_run, metrics)
    else:
        headline_metrics = []
        for directory in folders:
            headline_metrics += read_json(directory / "run.json").get("headline metrics", ["loss"])
        panels = collect_default_panels(curves_by_run, headline_metrics)
    if not panels:
        logged_names = sorted(set().union(*curves_by_run.values()))
        raise UserError(f"these runs have none of those metrics. They have: {', '.join(logged_names) or 'no steps'}.")
    draw_panels(panels, path)


def collect_named_panels(curves_by_run: dict[str, dict[str, Curve]], metrics: Sequence[str]) -> Panels:
    panels: Panels = {}
    for name in metrics:
        for run_name, curves in curves_by_run.items():
            if name in curves:
                panels.setdefault(name, {})[run_name] = curves[name]
    return panels


def collect_default_panels(curves_by_run: dict[str, dict[str, Curve]], headline_metrics: list[str]) -> Panels:
    """A metric's held-out values share its panel."""
    panels: Panels = {}
    for run_name, curves in curves_by_run.items():
        for name, curve in curves.items():
            if BOOKKEEPING_METRIC.fullmatch(name):
                continue
            label = run_name + HELD_OUT_SUFFIX if name.startswith("eval/") else run_name
            panels.setdefault(name.removeprefix("eval/"), {})[label] = curve
    titles = match_metrics(headline_metrics, panels) + [title for title, panel in panels.items() if is_varying(panel)]
    return {title: panels[title] for title in titles}


def is_varying(panel: dict[str, Curve]) -> bool:
    values = {value for curve in panel.values() for _, value in curve}
    return len(values) > 1 and max(map(len, panel.values())) > 2


def get_line_style(label: str, point_count: int) -> str:
    """Return a matplotlib format string. Two points get no line, which would suggest values between them."""
    is_held_out = label.endswith(HELD_OUT_SUFFIX)
    if point_count <= 2:
        return "o" if is_held_out else "."
    if is_held_out:
        return "o:"
    return ".-" if point_count < MAX_POINTS_WITH_MARKERS else "-"


def draw_panels(panels: Panels, path: Path, x_label: str = "step") -> None:
    """Each label has one colour in all panels."""
    from matplotlib.figure import Figure  # slow to import, and not needed until a run ends

    row_count = math.ceil(len(panels) / MAX_COLUMNS)
    column_count = math.ceil(len(panels) / row_count)
    figure = Figure(figsize=(max(4 * column_count, 6), 3 * row_count + 0.5), layout="constrained")
    colours: dict[str, str] = {}
    lines = {}
    for index, (title, panel) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(row_count, column_count, index, xlabel=x_label)
        axes.set_title(title, parse_math=False)
        axes.grid(alpha=0.3)
        for label, curve in panel.items():
            colour = colours.setdefault(label.removesuffix(HELD_OUT_SUFFIX), f"C{len(colours)}")
            steps, values = zip(*curve, strict=True)
            lines[label] = axes.plot(steps, values, get_line_style(label, len(curve)), color=colour, linewidth=1.2)[0]
    legend = figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=3, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path, dpi=100)
