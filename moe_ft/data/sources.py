"""Opens a file, a folder, a Hub id or a data set as rows to train on, and perhaps rows to evaluate on."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path

from moe_ft.data.arrow import dataset_rows
from moe_ft.data.conversation import Json, Notes
from moe_ft.data.files import DOCUMENT_TYPES, FILE_TYPES, file_parts
from moe_ft.data.rows import Part, Row, file_type
from moe_ft.data.splits import Split, split_of, without_split
from moe_ft.errors import UserError, first_line
from moe_ft.example import Example
from moe_ft.files import STATE_FOLDER

Rows = Iterable[Mapping[str, Json] | str | Example]  # a list, a `datasets` object or a pandas frame
Source = str | Path | Sequence[str | Path] | Rows | Mapping[str, Rows]  # a mapping holds named splits
_NEVER_DATA = re.compile(
    r"(licen[cs]e|copying|(?-i:NOTICE|CITATION))([-_](mit|apache|bsd|gpl|code|data|model))?\.(txt|md)"
    r"|requirements([-_](dev|tests?|docs))?\.txt|(dataset_infos?|metadata|config)\.json|~\$.*"
    r"|(_category_|_meta|package(-lock)?|[jt]sconfig|sidebars)\.json",  # of a documentation site
    re.IGNORECASE,
)
_ABOUT_THE_DATA = re.compile(r"(readme|changelog)([-_.]\w+)?\.(txt|md)")
_LISTED_NAMES = 8


@dataclass
class Splits:
    name: str
    train: list[Part]
    evaluation: list[Part] = field(default_factory=list)
    notes: Notes = field(default_factory=Counter)
    trains_whole: bool = False  # no row may be held out of `train`


def rows_of(parts: Sequence[Part]) -> Iterator[Row]:
    return (row for part in parts for row in part.rows())


def several_sources(source: Source) -> list[Source]:
    """A list of paths is several sources. Any other list is rows."""

    def is_path(item: object) -> bool:
        return isinstance(item, Path) or (isinstance(item, str) and bool(re.fullmatch(r"\S+", item)) and _is_file(item))

    return list(source) if isinstance(source, list | tuple) and source and all(map(is_path, source)) else [source]


def _is_file(name: str) -> bool:
    return file_type(Path(name)) in FILE_TYPES


def open_source(source: Source | Splits) -> Splits:
    if isinstance(source, Splits):
        return source
    name, notes = str(source) if isinstance(source, str | Path) else "The data set", Counter[str]()
    if not isinstance(source, str | Path):
        return _divided(name, _dataset_parts("the data set", source), notes)
    path = Path(source).expanduser()
    if path.is_dir():
        return _divided(name, _folder_parts(path, notes), notes)
    if path.exists():
        return _divided(name, _by_split_column(file_parts(path, notes)), notes)
    if _is_file(name) or name.startswith((".", "/", "~")):
        raise UserError(f"{source} does not exist.")
    return _divided(name, _hub_parts(name), notes)


def _dataset_parts(name: object, dataset: Iterable[object]) -> list[Part]:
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

    name, *config = source.split(":")
    split = config.pop() if config else ""
    try:
        dataset = datasets.load_dataset(name, *config, split=split or None)
    except (OSError, ValueError) as error:
        raise UserError(f"{source} is neither a file nor a Hub data set that loads: {first_line(error)}") from error
    return _by_split_column(_dataset_parts(source, dataset))


def _is_saved_dataset(folder: Path) -> bool:
    saved = all((folder / name).exists() for name in ("state.json", "dataset_info.json"))
    return saved or (folder / "dataset_dict.json").exists()


def _files_under(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Links are followed. Hidden files are passed over, and so are runs and models that were saved among the data."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "node_modules":
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in above | {folder.resolve()}:
            is_model = (path / STATE_FOLDER).exists() or any(path.glob("*.safetensors"))
            yield from () if is_model else _files_under(path, above | {folder.resolve()})


def _folder_parts(folder: Path, notes: Notes) -> list[Part]:
    if _is_saved_dataset(folder):
        import datasets

        return _dataset_parts(folder, datasets.load_from_disk(folder))
    visible = {file.relative_to(folder).as_posix(): file for file in _files_under(folder)}
    files = {
        name: file
        for name, file in visible.items()
        if file_type(file) in FILE_TYPES and not _NEVER_DATA.fullmatch(file.name)
    }
    if any(file_type(file) not in DOCUMENT_TYPES for file in files.values()):  # among documents, a README is one
        files = {name: file for name, file in files.items() if not _ABOUT_THE_DATA.fullmatch(file.name.lower())}
    if not files:
        raise UserError(f"{folder} holds no data files ({', '.join(FILE_TYPES)}).")
    skipped = [name for name in visible if name not in files]
    unread = [name for name in skipped if split_of(name.partition(".")[0], exact=True) == "train"]
    if unread and "train" not in map(split_of, files):
        raise UserError(f"{folder / unread[0]}: unknown file type. moe_ft reads {', '.join(FILE_TYPES)}.")
    _list(notes, "files skipped", skipped)
    return [
        replace(part, name=f"{name}/{part.name}".rstrip("/"))
        for name, file in files.items()
        for part in file_parts(file, notes)
    ]


def _by_split_column(parts: list[Part]) -> list[Part]:
    """One table whose rows name their own split."""

    def named(row: Json) -> Split | None:
        return split_of(str(row.get("split")), exact=True) if isinstance(row, Mapping) else None

    def rows_in(split: Split) -> Iterator[Row]:
        return ((place, row) for place, row in parts[0].rows() if (named(row) or "train") == split)

    if len(parts) != 1 or not any(named(row) for _, row in islice(parts[0].rows(), 1)):
        return parts
    splits = sorted({named(row) or "train" for _, row in parts[0].rows()})
    return [Part(split, partial(rows_in, split)) for split in splits] if len(splits) > 1 else parts


def _split_of_part(part: Part, training: list[Part]) -> Split | None:
    """None for a part that is neither trained nor evaluated on. `training` are the parts that are named as such."""
    if not training:  # only a bare name counts, and among documents not even that
        return (not part.is_document and split_of(part.name, exact=True)) or "train"
    if part.is_document:
        has_sibling = any(without_split(part.name) == without_split(other.name) for other in training)
        beside_rows = not any(other.is_document for other in training)
        return split_of(part.name, exact=not has_sibling) or (None if beside_rows else "train")
    return split_of(part.name) or (None if part.is_named_split else "train")


def _may_be_a_corpus(name: str) -> bool:
    """In a handbook, `training/` and `dev/` are subjects."""
    return file_type(Path(name)) == ".txt" or "training" not in name.lower()


def _divided(name: str, parts: list[Part], notes: Notes) -> Splits:
    training = [part for part in parts if split_of(part.name) == "train"]
    if all(part.is_document for part in parts):
        # "train timetable.md" is no split unless it has a sibling such as "test timetable.md".
        others = [without_split(part.name) for part in parts if split_of(part.name) in ("validation", "test")]
        training = [part for part in training if without_split(part.name) in others and _may_be_a_corpus(part.name)]
    by_split: dict[Split | None, list[Part]] = {"train": [], "validation": [], "test": [], None: []}
    for part in parts:
        by_split[_split_of_part(part, training)].append(part)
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
