"""Opens a file, a folder, a Hub id or a data set as rows to train on, and perhaps rows to evaluate on."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from moe_ft.data.arrow import dataset_rows
from moe_ft.data.conversation import Json, Notes
from moe_ft.data.files import DOCUMENT_TYPES, FILE_TYPES, file_parts
from moe_ft.data.rows import Part, Row, file_type
from moe_ft.data.splits import Split, split_of
from moe_ft.errors import UserError, first_line

Source = str | Path | Mapping[str, Iterable[Json]] | Iterable[Json]
_NEVER_DATA = re.compile(
    r"(licen[cs]e|copying|notice|citation|requirements)([-_]\w+)?\.(txt|md)|(dataset_infos?|metadata|config)\.json|~\$.*"
)
_ABOUT_THE_DATA = re.compile(r"(readme|changelog)([-_.]\w+)?\.(txt|md)")
_LISTED_NAMES = 8


@dataclass
class Splits:
    name: str
    train: list[Part]
    evaluation: list[Part] = field(default_factory=list)
    notes: Notes = field(default_factory=Counter)


def rows_of(parts: Sequence[Part]) -> Iterator[Row]:
    return (row for part in parts for row in part.rows())


def several_sources(source: Source) -> list[Source]:
    """A list of paths is several sources. Any other list is rows."""

    def is_path(item: object) -> bool:
        return isinstance(item, Path) or (isinstance(item, str) and bool(re.fullmatch(r"\S+", item)) and _is_file(item))

    return list(source) if isinstance(source, list | tuple) and source and all(map(is_path, source)) else [source]


def _is_file(name: str) -> bool:
    return file_type(Path(name)) in FILE_TYPES


def open_source(source: Source) -> Splits:
    name, notes = str(source) if isinstance(source, str | Path) else "The data set", Counter[str]()
    if not isinstance(source, str | Path):
        return _divided(name, _dataset_parts("the data set", source), notes)
    path = Path(source).expanduser()
    if path.is_dir():
        return _divided(name, _folder_parts(path, notes), notes)
    if path.exists():
        return _divided(name, file_parts(path, notes), notes)
    if _is_file(name) or name.startswith((".", "/", "~")):
        raise UserError(f"{source} does not exist.")
    return _divided(name, _hub_parts(name), notes)


def _dataset_parts(name: object, dataset: Mapping[str, Iterable[Json]] | Iterable[Json]) -> list[Part]:
    if not isinstance(dataset, Mapping):
        return [Part("", partial(dataset_rows, name, dataset))]
    if len(dataset) > 1 and "train" not in map(split_of, map(str, dataset)):
        raise UserError(f"Pass one split of {name}; it has {', '.join(map(str, dataset))}.")
    return [
        Part(str(split), partial(dataset_rows, f"{name}, {split}", rows), is_named_split=True)
        for split, rows in dataset.items()
    ]


def _hub_parts(source: str) -> list[Part]:
    """`owner/name`, `owner/name:split` or `owner/name:config:split`, where the split may be left empty."""
    import datasets

    name, *rest = source.split(":")
    try:
        dataset = datasets.load_dataset(name, *rest[:-1], split=rest[-1] or None if rest else None)
    except (OSError, ValueError) as error:
        raise UserError(f"{source} is neither a file nor a Hub data set that loads: {first_line(error)}") from error
    return _dataset_parts(source, dataset)


def _is_saved_dataset(folder: Path) -> bool:
    saved = all((folder / name).exists() for name in ("state.json", "dataset_info.json"))
    return saved or (folder / "dataset_dict.json").exists()


def _folder_parts(folder: Path, notes: Notes) -> list[Part]:
    if _is_saved_dataset(folder):
        import datasets

        return _dataset_parts(folder, datasets.load_from_disk(folder))
    found = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}
    visible = {name: file for name, file in found.items() if "/." not in f"/{name}"}
    files = {
        name: file
        for name, file in visible.items()
        if file_type(file) in FILE_TYPES and not _NEVER_DATA.fullmatch(file.name.lower())
    }
    if any(file_type(file) not in DOCUMENT_TYPES for file in files.values()):  # among documents, a README is one
        files = {name: file for name, file in files.items() if not _ABOUT_THE_DATA.fullmatch(file.name.lower())}
    if not files:
        raise UserError(f"{folder} holds no data files ({', '.join(FILE_TYPES)}).")
    _list(notes, "files skipped", [name for name in visible if name not in files])
    return [
        replace(part, name=f"{name}/{part.name}".rstrip("/"))
        for name, file in files.items()
        for part in file_parts(file, notes)
    ]


def _divided(name: str, parts: list[Part], notes: Notes) -> Splits:
    """Beside a part named as training data, any mention of another split counts. Elsewhere, only a bare name does."""
    has_train = any(split_of(part.name, exact=part.is_document) == "train" for part in parts)
    by_split: dict[Split | None, list[Part]] = {"train": [], "validation": [], "test": [], None: []}
    for part in parts:
        split = None if part.is_document and not has_train else split_of(part.name, part.is_document or not has_train)
        by_split[split or (None if part.is_named_split and has_train else "train")].append(part)
    if not by_split["train"]:
        return Splits(name, parts, notes=notes)
    train, evaluation = by_split["train"], by_split["validation"] or by_split["test"]
    unused = by_split[None] + (by_split["test"] if by_split["validation"] else [])
    if len(parts) > 1 or notes:
        for role, chosen in (("for training", train), ("for evaluation", evaluation), ("not used", unused)):
            _list(notes, f"files or splits {role}", [part.name for part in chosen if part.name])
    return Splits(name, train, evaluation, notes)


def _list(notes: Notes, what: str, names: list[str]) -> None:
    if names:
        more = ", …" if len(names) > _LISTED_NAMES else ""
        notes[f"{what}: {', '.join(names[:_LISTED_NAMES])}{more}"] = len(names)
