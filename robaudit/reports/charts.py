"""Line and scatter charts, as SVG that takes its colours from the page's style sheet."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from xml.etree.ElementTree import tostring

import leather
from markupsafe import Markup

from robaudit.reports import phrases
from robaudit.results.summary import AuditSummary, Summary

Point = tuple[float, float]


class Series(NamedTuple):
    name: str
    colour: str  # a CSS variable's name
    points: Sequence[Point]


class Figure(NamedTuple):
    svg: Markup
    legend: Sequence[Series]


@dataclass
class _Axis(leather.Scale):
    """Leather's own linear scale searches for ticks in `Decimal`, which is slow."""

    name: str
    marks: Sequence[float]
    label: Callable[[float], str] = "{:.3g}".format

    def contains(self, value: float) -> bool:
        return True

    def project(self, value: float, start: float, end: float) -> float:
        share = (value - self.marks[0]) / (self.marks[-1] - self.marks[0])
        return round(start + share * (end - start), 1)

    def ticks(self) -> Sequence[float]:
        return self.marks

    def format_tick(self, value: float, index: int, count: int) -> str:
        return self.label(value)


def _marks(low: float, high: float, least: float = 0.0) -> list[float]:
    """About five round numbers that span the range."""
    rough = max((high - low) / 5, least) or 0.2
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _draw(x: _Axis, y: _Axis, lines: list[Series], dots: list[Series], radius: float) -> Markup:
    chart = leather.Chart()
    chart.set_x_scale(x)
    chart.set_y_scale(y)
    chart.add_x_axis(name=x.name)
    chart.add_y_axis(name=y.name)
    for _, colour, points in lines:
        chart.add_line(points, stroke_color=f"var(--{colour})")
    for _, colour, points in dots:
        chart.add_dots(points, fill_color=f"var(--{colour})", radius=radius)
    drawing = chart.to_svg_group(500, 340)
    background, frame = drawing
    drawing.remove(background)
    frame.remove(frame[0])  # the legend: the page writes its own, in which long names can wrap
    frame[0].attrib.pop("transform")
    box = "14 12 486 296"
    return Markup('<svg viewBox="{}" role="img" aria-label="{} against {}">{}</svg>').format(
        box, y.name, x.name, Markup(tostring(drawing, encoding="unicode"))
    )


def _accuracy(x: _Axis, series: list[Series]) -> Figure:
    y = _Axis("accuracy", [0, 0.25, 0.5, 0.75, 1], "{:.0%}".format)
    return Figure(_draw(x, y, series, series, 3 if len(series[0].points) < 40 else 1.5), series)


def _by_checkpoint(summary: Summary) -> list[list[AuditSummary]]:
    """Each checkpoint's audits, by rising epsilon, which is how the summary lists them."""
    width = len({audit.epsilon for audit in summary.audits})
    return [summary.audits[at : at + width] for at in range(0, len(summary.audits), width)]


def over_epsilon(summary: Summary) -> Figure | None:
    """For the five checkpoints that are most robust on the whole."""
    curves = [c for c in _by_checkpoint(summary) if len(c) > 1 and all(a.whole for a in c)]
    curves.sort(key=lambda curve: -sum(audit.robust.count for audit in curve))
    if not curves:
        return None
    series = []
    for index, curve in enumerate(curves[:5]):
        first = curve[0]
        start = first.attacked / first.robust.total
        points = [(0.0, start), *((a.epsilon, a.robust_accuracy or 0.0) for a in curve)]
        series.append(Series(first.name, f"series{index}", points))
    last = curves[0][-1]
    unit = 255 if "/" in phrases.radius(last.epsilon) else 1
    marks = [mark / unit for mark in _marks(0, last.epsilon * unit)]
    label = (lambda value: f"{value * 255:.3g}/255") if unit > 1 else "{:.3g}".format
    return _accuracy(_Axis(f"{last.norm.title()} epsilon", marks, label), series)


def over_checkpoints(summary: Summary) -> Figure | None:
    """Clean accuracy, and robust accuracy at up to five epsilons."""
    checkpoints = _by_checkpoint(summary)
    columns = [
        [(place, audit) for place, audit in enumerate(column, 1) if audit.whole]
        for column in zip(*checkpoints, strict=False)
    ]
    columns = [column for column in columns if len(column) > 1]
    if not columns:
        return None
    series = [Series("clean", "muted", [(at, a.clean_accuracy or 0.0) for at, a in columns[0]])]
    for index, column in enumerate(columns[:: math.ceil(len(columns) / 5)]):
        points = [(place, audit.robust_accuracy or 0.0) for place, audit in column]
        series.append(Series(f"robust at {phrases.threat(column[0][1])}", f"series{index}", points))
    marks = _marks(1, len(checkpoints), least=1)
    return _accuracy(_Axis("checkpoint number", marks), series)


def scatter(
    x: str, y: str, points: Sequence[tuple[str, float | None, float | None]]
) -> Figure | None:
    """Points by outcome, on equal axes, with the line on which both values agree."""
    groups: dict[str, list[Point]] = {}
    for outcome, across, up in points:
        if across is not None and up is not None:
            groups.setdefault(outcome, []).append((across, up))
    if not groups:
        return None
    values = [0.0, *(value for group in groups.values() for point in group for value in point)]
    marks = _marks(min(values), max(values))
    diagonal = Series("equal", "rule", [(marks[0], marks[0]), (marks[-1], marks[-1])])
    dots = [Series(name, name, group) for name, group in sorted(groups.items(), reverse=True)]
    return Figure(_draw(_Axis(x, marks), _Axis(y, marks), [diagonal], dots, 2.5), dots)
