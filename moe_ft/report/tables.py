"""A report's figures as rows of text, shared by the terminal, the page and the model card."""

from collections.abc import Mapping, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text
from tqdm import tqdm

from moe_ft.report.schema import Inspection, Report

Rows = list[list[str]]
_CELL_FRAME = 3  # a border and two spaces
_LEARNING_COLUMNS = {
    "nll_before": ("Loss before", ".3f"),
    "nll_after": ("Loss after", ".3f"),
    "exact_match_before": ("Exact before", ".1%"),
    "exact_match_after": ("Exact after", ".1%"),
}


def _cell(figures: Mapping[str, object], key: str, style: str, intervals: bool) -> str:
    if figures.get(key) is None:
        return "–"
    text = format(figures[key], style)
    bounds = figures.get(f"{key}_interval")
    if intervals and isinstance(bounds, list):
        low, high = bounds
        text += f" [{low:{style}}, {high:{style}}]"
    return text


def figures_by_domain(report: Report) -> list[tuple[str, Mapping[str, object]]]:
    """The new domain, if it was measured, and then the original ones."""
    domains: list[tuple[str, Mapping[str, object]]] = list(report.get("original", {}).items())
    if new := report.get("new"):
        domains.insert(0, ("new domain", new))
    return domains


def figure_rows(report: Report, intervals: bool = False) -> Rows:
    """The header, then one row for each domain."""
    columns = _LEARNING_COLUMNS | {
        "kl": ("KL", ".4f"),
        "first_token_kl": ("First-token KL", ".3f"),
        "kl_noise_floor": ("KL floor", ".4f"),
        "top1_agreement": ("Same top-1", ".1%"),
        "routing_overlap": ("Same experts", ".1%"),
        "tokens": ("Tokens", ","),
    }
    domains = figures_by_domain(report)
    used = [key for key in columns if any(figures.get(key) is not None for _, figures in domains)]
    rows = [[name, *(_cell(figures, key, columns[key][1], intervals) for key in used)] for name, figures in domains]
    return [["Domain", *(columns[key][0] for key in used)], *rows]


def source_rows(report: Report) -> Rows:
    """Counts and scores for each source of the new data. Their names are paths, so the model card leaves them out."""
    sources = report.get("training", {}).get("sources", {})
    counts = {"rows": "Rows", "tokens": "Tokens", "evaluation_rows": "Evaluation rows"}
    by_source = report.get("new_by_source") or {}
    shown = _LEARNING_COLUMNS if by_source else {}
    rows = [
        [
            name,
            *(_cell(figures, key, ",", False) for key in counts),
            *(_cell(by_source.get(name, {}), key, style, False) for key, (_, style) in shown.items()),
        ]
        for name, figures in sources.items()
    ]
    return [["Source", *counts.values(), *(title for title, _ in shown.values())], *rows] if rows else []


def preference_rows(report: Report, intervals: bool = False) -> Rows:
    figures = report.get("preference")
    if not figures:
        return []
    columns = {
        "accuracy": ("Preference accuracy", ".1%"),
        "margin": ("Margin", ".3f"),
        "likelier_before": ("Chosen likelier before", ".1%"),
        "likelier_after": ("Chosen likelier after", ".1%"),
    }
    shown = {key: column for key, column in columns.items() if key in figures}
    cells = [_cell(figures, key, style, intervals) for key, (_, style) in shown.items()]
    return [["Held-out rows", *(title for title, _ in shown.values())], [str(figures["count"]), *cells]]


def skill_rows(report: Report) -> Rows:
    rows = [
        [
            name,
            str(skill["count"]),
            f"{skill['before']:.0%}",
            f"{skill['after']:.0%}",
            str(skill["lost"]),
            str(skill["gained"]),
        ]
        for name, skill in report.get("skills", {}).items()
    ]
    return [["Skill", "Requests", "Right before", "Right after", "Lost", "Gained"], *rows] if rows else []


def study_rows(report: Report) -> Rows:
    quiz, rows = report.get("study"), []
    if quiz and (accuracy := quiz["accuracy"]):
        shares = accuracy["before"], accuracy["after"], quiz["open_book"] or 0.0
        rows.append(["answered rightly", str(accuracy["count"]), *(f"{share:.0%}" for share in shares)])
    if quiz and quiz["unanswerable"]:
        invented = [_cell(quiz, key, ".0%", False) for key in ("invented_before", "invented_after")]
        rows.append(["unanswerable, but answered", str(quiz["unanswerable"]), *invented, "–"])
    return [["Held-out questions", "Count", "Before", "After", "Base with the passage"], *rows] if rows else []


def score_rows(report: Report) -> Rows:
    rows = [
        [name, f"{score['before']:.4g}", f"{score['after']:.4g}"] for name, score in report.get("scores", {}).items()
    ]
    return [["Score", "Before", "After"], *rows] if rows else []


def inspection_rows(inspection: Inspection) -> Rows:
    header = ["Domain", "Tokens", "Loss", "Imbalance", "Worst layer", "Entropy", "Idle experts"]
    return [header] + [
        [
            name,
            f"{domain['tokens']:,}",
            f"{domain['nll']:.3f}",
            f"{mean(domain['imbalance']):.2f}",
            f"{max(domain['imbalance']):.2f}",
            f"{mean(domain['entropy']):.2f}",
            str(domain["idle_experts"]),
        ]
        for name, domain in inspection["domains"].items()
    ]


def mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def print_rows(rows: Rows, title: str | None = None) -> None:
    """As several tables, each with the first column, if one would be wider than the terminal."""
    if not rows:
        return
    console = Console() if Console().is_terminal else Console(width=160)
    widths = [max(map(cell_len, column)) + _CELL_FRAME for column in zip(*rows, strict=True)]
    widths[0] = min(widths[0], console.width // 2)
    parts = [[0]]
    for place in range(1, len(widths)):
        if len(parts[-1]) > 1 and sum(widths[shown] for shown in parts[-1]) + widths[place] >= console.width:
            parts.append([0])
        parts[-1].append(place)
    with tqdm.external_write_mode():  # which takes the status line away meanwhile
        for part in parts:
            console.print(_table([[row[place] for place in part] for row in rows], title))


def _table(rows: Rows, title: str | None) -> Table:
    table = Table(title=title)
    for place, name in enumerate(rows[0]):
        table.add_column(Text(name), justify="right" if place else "left", overflow="fold")
    for row in rows[1:]:
        table.add_row(*map(Text, row))  # as Text, so that brackets in names are not read as markup
    return table
