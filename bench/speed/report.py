"""A comparison's Markdown table and its chart."""

from pathlib import Path
from statistics import median

from bench.speed.workload import SIDES, Result, Side

SideResults = dict[Side, list[Result]]  # each side's repeats; empty for a side that failed or was not selected
COLUMNS = (
    "Workload",
    "nanoalign/s",
    "Baseline/s",
    "Speed",
    "GB",
    "Memory",
    "Start-up, s",
    "Warm-up, s",
    "Of peak",
    "Tied groups",
    "Baseline",
)


def get_median(results: list[Result], key: str) -> float:
    return median(result[key] for result in results)


def compute_ratio(sides: SideResults, key: str) -> float:
    return get_median(sides["nanoalign"], key) / get_median(sides["baseline"], key)


def format_rate(results: list[Result]) -> str:
    """The median rate and, with repeats, half of their range."""
    if not results:
        return ""
    rates = [result["rate"] for result in results]
    rate = median(rates)
    text = f"{rate:,.0f}" if rate >= 100 else f"{rate:#.3g}"
    if len(rates) > 1:
        text += f" ± {(max(rates) - min(rates)) / 2 / rate:.0%}"
    return text


def format_ratio(sides: SideResults, key: str) -> str:
    if not all(sides.values()):
        return ""
    return f"**{compute_ratio(sides, key):.2f}x**"


def format_both_sides(sides: SideResults, key: str, format_spec: str = ".1f") -> str:
    """nanoalign's median / the baseline's, of the sides that have `key`."""
    cells = []
    for side in SIDES:
        if sides[side] and key in sides[side][0]:
            cells.append(format(get_median(sides[side], key), format_spec))
    return " / ".join(cells)


def format_utilization(results: list[Result], peaks: dict[str, float]) -> str:
    for key, peak in peaks.items():
        if results and key in results[0]:
            return f"{get_median(results, key) / peak:.0%}"
    return ""


def format_table(results: dict[str, SideResults], peaks: dict[str, float]) -> str:
    lines = [f"| {' | '.join(COLUMNS)} |", "|---" * len(COLUMNS) + "|"]
    for name, sides in results.items():
        cells = [
            name,
            format_rate(sides["nanoalign"]),
            format_rate(sides["baseline"]),
            format_ratio(sides, "rate"),
            format_both_sides(sides, "peak_gb"),
            format_ratio(sides, "peak_gb"),
            format_both_sides(sides, "startup_seconds"),
            format_both_sides(sides, "warmup_seconds"),
            format_utilization(sides["nanoalign"], peaks),
            format_both_sides(sides, "tie_share", ".0%"),
            sides["baseline"][0]["library"] if sides["baseline"] else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def draw_chart(results: dict[str, SideResults], path: Path) -> None:
    """Bars of speed and memory ratios. Every workload in `results` must have both sides."""
    from matplotlib.figure import Figure  # slow to import, and a run of one side draws nothing

    titles = {"rate": "Speed, as a multiple of the baseline's", "peak_gb": "Peak memory, as a share of the baseline's"}
    figure = Figure(figsize=(9, 1 + 0.28 * len(results)), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        ratios = [compute_ratio(sides, key) for sides in results.values()]
        bars = axes.barh(list(results), ratios)
        axes.bar_label(bars, fmt="%.2fx", padding=2)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, xlim=(0, 1.18 * max(*ratios, 1)), ylim=(len(results) - 0.4, -0.6))
    figure.savefig(path, dpi=100)
