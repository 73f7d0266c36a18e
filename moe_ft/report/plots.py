"""A report's pictures, as PNG bytes."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from moe_ft.report.schema import Report

HEAT_RANGE = 3  # doublings either side of an even share
_HEAT_LEVELS = 33
Line = tuple[Sequence[float], Sequence[float]]  # x and y
_STYLE: Any = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
}


@contextmanager
def drawing(output: io.BytesIO, width: float = 5.4, height: float = 3.0, columns: int = 1) -> Iterator[Any]:
    """Yield axes, then write the figure to `output`. Labels are plain text, never mathtext."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((width, height), layout="constrained")
        yield figure.subplots(1, columns)
        figure.savefig(output, format="png", dpi=130)


def _short(label: str) -> str:
    return label if len(label) <= 32 else label[:31] + "…"


def _log_axis(axis: Axis) -> None:
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(matplotlib.ticker.NullFormatter())


def forgetting_plot(report: Report) -> bytes:
    domains, output = report["original"], io.BytesIO()
    kl = np.array([domain["kl"] for domain in domains.values()])
    bounds = np.array([domain["kl_interval"] for domain in domains.values()]).T
    with drawing(output, height=1.0 + 0.35 * len(domains)) as axes:
        axes.barh(range(len(kl)), kl, xerr=np.abs(bounds - kl), color="#3b6ea5", tick_label=list(map(_short, domains)))
        axes.invert_yaxis()
        axes.set_xlabel("KL to the base, nats a token, with 95% intervals")
    return output.getvalue()


def line_plot(lines: Mapping[str, Line], x_label: str, y_label: str) -> bytes:
    output = io.BytesIO()
    with drawing(output) as axes:
        drawn = [axes.plot(x, y, marker="." if len(x) < 64 else None)[0] for x, y in lines.values()]
        axes.set(xlabel=x_label, ylabel=y_label, ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(drawn, list(map(_short, lines)))
    return output.getvalue()


def heat_map(hit_rates: list[list[float]]) -> bytes:
    """One pixel for each layer and expert, which the page enlarges. A small palette keeps big models light."""
    rates = np.array(hit_rates)
    doublings = np.log2(np.maximum(rates * rates.shape[1], 1e-9)).clip(-HEAT_RANGE, HEAT_RANGE)
    image = Image.fromarray(np.rint((doublings / HEAT_RANGE + 1) / 2 * (_HEAT_LEVELS - 1)).astype(np.uint8))
    image.putpalette(matplotlib.colormaps["RdBu_r"](np.linspace(0, 1, _HEAT_LEVELS), bytes=True)[:, :3].tobytes())
    output = io.BytesIO()
    image.save(output, "png", optimize=True)
    return output.getvalue()


def frontier_plot(panels: Mapping[str, tuple[str, Mapping[str, tuple[float, float]]]]) -> bytes:
    """For each title: the name of the gain, and each run's (forgetting, gain)."""
    output = io.BytesIO()
    names = list(dict.fromkeys(name for _, points in panels.values() for name in points))
    with drawing(output, 2.6 + 3.4 * len(panels), 3.3, len(panels)) as all_axes:
        marks = {}
        for axes, (title, (gain_name, points)) in zip(np.atleast_1d(all_axes), panels.items(), strict=True):
            for name, (forgetting, gain) in points.items():
                place = names.index(name)
                marks[name] = axes.scatter(
                    max(forgetting, 1e-4), gain, s=55, c=f"C{place % 10}", marker="osD^vPX*"[place % 8]
                )
            moved = [max(forgetting, 1e-4) for forgetting, _ in points.values()]
            gains = [gain for _, gain in points.values()]
            axes.set(
                title=title, xscale="log", xlabel="Forgetting (mean KL, nats a token)", ylabel=f"Gain ({gain_name})"
            )
            axes.set(xlim=(min(moved) / 4, max(moved) * 4), ylim=(min(0, *gains) * 1.15, max(*gains, 0.01) * 1.15))
            _log_axis(axes.xaxis)
            axes.grid(alpha=0.25)
        axes.figure.legend(marks.values(), list(map(_short, marks)), loc="outside right center")
    return output.getvalue()
