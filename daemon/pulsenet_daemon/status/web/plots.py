"""Stacked bars by version. Only the bars are SVG, so the words keep their size on any screen."""

import math
from collections.abc import Callable, Iterator, Mapping
from statistics import median
from xml.etree.ElementTree import Element

from pulsenet_daemon.status.web.markup import tag

Bars = Mapping[int, Mapping[str, float]]  # By version, oldest first, and then by part.

_MOST_MEDIANS = 5  # A join may take a thousand times what a step does, and would flatten the rest.
_FEWEST_SLOTS = 12


def plot(
    title: str,
    bars: Bars,
    show: Callable[[float], str],
    name: Callable[[int], str] = "version {}".format,
) -> Element:
    if not bars:
        return tag("section.plot", tag("h2", title), tag("p.quiet", "Nothing to show yet."))
    versions, totals = [*bars], [sum(parts.values()) for parts in bars.values()]
    top = _round_up(min(max(totals), _MOST_MEDIANS * median(totals)))
    summary = f"latest {show(totals[-1])}, median {show(median(totals))}"
    if max(totals) > top:
        summary += f", most {show(max(totals))}"
    slot = 100 / len(bars)
    drawn = (
        tag(
            "g",
            tag("title", f"{name(version)}: {show(sum(parts.values()))}"),
            *_stack(parts, slot * (number + 0.5), 0.75 * min(slot, 100 / _FEWEST_SLOTS), top),
        )
        for number, (version, parts) in enumerate(bars.items())
    )
    kinds = dict.fromkeys(kind for parts in bars.values() for kind in parts)
    legend = [tag(f"li.{kind}", kind) for kind in kinds if len(kinds) > 1]
    ends = (tag("span", name(each)) for each in sorted({versions[0], versions[-1]}))
    return tag(
        "section.plot",
        tag("h2", title, tag("small", summary)),
        tag(
            "div.chart",
            tag("div.y", tag("span", show(top)), tag("span", show(top / 2)), tag("span", "0")),
            tag("svg", *drawn, role="img", aria_label=f"{title}: {summary}"),
            tag("div.x", *ends),
        ),
        tag("ul.legend", *legend),
    )


def _stack(
    parts: Mapping[str, float], middle: float, width: float, top: float
) -> Iterator[Element]:
    y = 100.0
    for name, value in parts.items():
        height = min(100 * value / top, y)
        y -= height
        box = {"x": middle - width / 2, "y": y, "width": width, "height": height}
        yield tag(f"rect.{name}", **{key: f"{each:.2f}%" for key, each in box.items()})


def _round_up(value: float) -> float:
    if value <= 0:
        return 1
    power = 10.0 ** math.floor(math.log10(value))
    return next(
        power * each for each in (1, 1.2, 1.6, 2, 3, 4, 6, 8, 10, 20) if power * each >= value
    )
