"""An analysis as one HTML file with no script, in the look of the status page."""

from importlib.resources import files
from xml.etree.ElementTree import Element

from pulsenet._analysis.run import Analysis
from pulsenet._wording import size
from pulsenet_cli.commands.analyze.findings import Table, conclusion, tables
from pulsenet_daemon.status.web.markup import document, tag
from pulsenet_daemon.status.web.plots import plot

_TONES = {"sparse": "ok", "dense": "trouble"}
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def report(analysis: Analysis, seconds: float) -> bytes:
    level, headline, advice = conclusion(analysis, seconds)
    steps = (analysis.bf16 or analysis.saved).steps
    run, where = f"{steps[0].old} to {steps[-1].new}", ", in BF16" if analysis.bf16 else ""
    shares = {at: {"patch": 100 * each.changed / each.total} for at, each in enumerate(steps)}
    patches = {at: {"patch": each.patch_bytes} for at, each in enumerate(steps)}
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", f"Sparsity from {run}"),
        _style("pulsenet_daemon.status.web", "page.css"),
        _style("pulsenet_cli.commands.analyze", "report.css"),
    )
    main = tag(
        "main",
        tag(
            f"section.verdict.{_TONES.get(level, 'behind')}",
            tag("h1", headline),
            *(tag("p", p) for p in advice),
        ),
        plot(f"Weights changed{where}", shares, "{:.3g}%".format, lambda at: steps[at].new),
        plot(f"Patch size{where}", patches, size, lambda at: steps[at].new),
        *map(_section, tables(analysis, seconds)),
    )
    header = tag("header", tag("strong", "pulsenet analyze"), tag("span", run))
    return document(tag("html", head, tag("body", header, main), lang="en"))


def _style(package: str, name: str) -> Element:
    style = tag("style")
    style.text = (files(package) / name).read_text()
    return style


def _section(table: Table) -> Element:
    most = max(row.amount for row in table.rows) or 1
    headings = (tag("th", each) for each in table.headings)
    rows = (
        tag(
            "tr",
            *(tag("td", cell) for cell in row.cells),
            tag("td.bar", tag("div.patch", style=f"width: {row.amount / most:.2%}")),
        )
        for row in table.rows
    )
    head = tag("thead", tag("tr", *headings, tag("th.bar", table.amount.capitalize())))
    return tag("section", tag("h2", table.title), tag("table", head, tag("tbody", *rows)))
