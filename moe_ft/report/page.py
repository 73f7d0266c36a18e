"""Writes report.json and the single offline page that shows it."""

import base64
from collections.abc import Mapping
from pathlib import Path

from jinja2 import Environment, PackageLoader
from tqdm import tqdm

from moe_ft.errors import UserError
from moe_ft.files import PathLike, read_json, write_json, write_text
from moe_ft.report import plots, tables
from moe_ft.report.judgement import judge
from moe_ft.report.schema import LogEntry, Report
from moe_ft.report.verdict import forgetting, gain, verdict

_MAX_CURVE_POINTS = 500


def _render(template: str, **values: object) -> str:
    environment = Environment(loader=PackageLoader("moe_ft.report", "."), autoescape=True, trim_blocks=True)
    environment.filters["png"] = lambda data: "data:image/png;base64," + base64.b64encode(data).decode()
    environment.filters["percent"] = lambda value: "–" if value is None else f"{value:.1%}"
    return environment.get_template(template).render(plots=plots, tables=tables, **values)


def _curves(history: list[LogEntry], *prefixes: str) -> dict[str, plots.Line]:
    keys = dict.fromkeys(key for entry in history for key in entry if key.startswith(prefixes))
    curves: dict[str, plots.Line] = {}
    for key in keys:
        entries = [entry for entry in history if key in entry]
        shown = entries[:: len(entries) // _MAX_CURVE_POINTS + 1]
        curves[key] = [entry["step"] for entry in shown], [entry[key] for entry in shown]
    return curves


def _by_layer(report: Report, key: str) -> dict[str, plots.Line]:
    """A line for each domain that has this figure."""
    domains: Mapping[str, Mapping[str, object]]
    if inspection := report.get("inspection"):
        domains, layers = inspection["domains"], inspection["layers"]
    else:
        domains, layers = report["routing"], report["layers"]
    return {name: (layers, values) for name, domain in domains.items() if isinstance(values := domain.get(key), list)}


def write_report(report: Report, folder: PathLike) -> None:
    """Also prints the main table and the verdict."""
    if "original" in report:
        report["verdict"] = judge(report)
    write_json(Path(folder, "report.json"), report, indent=None)
    history, inspection = report.get("history", []), report.get("inspection")
    sentences = verdict(report)
    page = _render(
        "report.html.jinja",
        report=report,
        verdict=sentences,
        learning=_curves(history, "loss", "eval_loss", "held_out_loss"),
        forgetting=_curves(history, "forgetting/", "anchor/kl"),
        by_layer={key: _by_layer(report, key) for key in ("drift", "plugin_firing", "imbalance", "entropy")},
    )
    write_text(Path(folder, "report.html"), page)
    tables.print_rows(tables.inspection_rows(inspection) if inspection else tables.figure_rows(report))
    tables.print_rows(tables.preference_rows(report))
    if report.get("new_by_source"):
        tables.print_rows(tables.source_rows(report))
    tables.print_rows(tables.study_rows(report))
    tables.print_rows(tables.skill_rows(report))
    tables.print_rows(tables.score_rows(report))
    tqdm.write("\n".join([*sentences, f"Report: {Path(folder, 'report.html')}"]))


def write_comparison(runs: list[str], to: PathLike) -> None:
    reports: dict[str, Report] = {run: read_json(Path(run, "report.json")) for run in runs}
    for run, report in reports.items():
        if not (report.get("new") and report.get("original")):
            raise UserError(f"{run} has no evaluation of a new domain. Run `moe-ft eval` with --eval_data first.")
        if report["original"].keys() != reports[runs[0]]["original"].keys():
            raise UserError(f"{run} and {runs[0]} measured forgetting on different domains, so they do not compare.")
    short = [Path(run).absolute().name for run in reports]
    names = short if len(set(short)) == len(short) else list(reports)
    by_loss = len({gain(report).name for report in reports.values()}) > 1  # the one measure that every run has
    gain_name = "fall in loss" if by_loss else gain(reports[runs[0]]).name
    points: dict[str, tuple[float, float]] = {}
    rows = [["Run", "Method", f"Gain ({gain_name})", "Forgetting (mean KL)"]]
    for name, report in zip(names, reports.values(), strict=True):
        assert report["new"]
        learned = -report["new"]["nll_change"] if by_loss else gain(report).value
        lost = forgetting(report)
        points[name] = lost, learned
        rows.append([name, report.get("training", {}).get("method", "–"), f"{learned:.3f}", f"{lost:.4f}"])
    write_text(to, _render("compare.html.jinja", rows=rows, plot=plots.frontier_plot({"": (gain_name, points)})))
    tables.print_rows(rows)
    print(f"Plot: {to}")
