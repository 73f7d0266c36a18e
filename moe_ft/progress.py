"""Messages and progress on standard error, from the first process only.

A run is a list of phases, each with its expected *work* in tokens of a forward pass. One status line shows the phase,
what it is doing, and the time that the whole run has left. Without a terminal, the same comes as plain lines.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from time import monotonic

from tqdm import tqdm

BACKWARD_WORK = 2.5  # of a token that is trained on
DECODING_WORK = 3.0  # of a token that is generated
_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_REDRAWS = 60.0, 0.5
_MOST_DONE = 0.95  # a phase that outruns its estimate is not shown as finished


def _is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if _is_first_process():
        tqdm.write(message, file=sys.stderr)


def printable(text: str) -> str:
    """With control characters spelled out, so that a text cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


class _Status:
    """One line that is redrawn on a terminal, and elsewhere printed now and then."""

    def __init__(self, plain: bool = False) -> None:
        self.is_drawn = _is_first_process() and sys.stderr.isatty() and not plain
        self._bar: tqdm | None = None
        self.shown_at = monotonic()

    @property
    def is_due(self) -> bool:
        return monotonic() - self.shown_at > (_SECONDS_BETWEEN_REDRAWS if self.is_drawn else _SECONDS_BETWEEN_LINES)

    def show(self, text: str, share: float | None) -> None:
        self.shown_at = monotonic()
        if not self.is_drawn:
            return say(text)
        self._bar = self._bar or tqdm(total=1.0, file=sys.stderr, leave=False, dynamic_ncols=True)
        self._bar.bar_format = "{desc}" if share is None else "|{bar:20}| {desc}"
        self._bar.n, self._bar.desc = share or 0.0, text
        self._bar.refresh()

    def close(self) -> None:
        if self._bar:
            self._bar.close()


class _Phases:
    def __init__(self, work: Mapping[str, float], plain: bool) -> None:
        self.work, self.status = dict(work), _Status(plain)
        self.name, self.detail, self.done, self.began = "", "", 0.0, monotonic()
        self.started = monotonic()
        self.counts_steps = False  # then the steps say how far the phase is, and passes do not
        self.pace: float | None = None  # seconds for a unit of work, in the latest phase that did any

    def begin(self, name: str) -> None:
        self.name, self.detail, self.done, self.began, self.counts_steps = name, "", 0.0, monotonic(), False
        say(self._title)

    @property
    def _title(self) -> str:
        return f"[{list(self.work).index(self.name) + 1}/{len(self.work)}] {self.name}" if self.name else ""

    def seconds_left(self) -> float | None:
        if self.done:
            self.pace = (monotonic() - self.began) / self.done
        if self.pace is None or not self.name:
            return None
        expected = self.work[self.name]
        later = list(self.work.values())[list(self.work).index(self.name) + 1 :]
        here = expected - (self.done if self.counts_steps else min(self.done, _MOST_DONE * expected))
        return (here + sum(later)) * self.pace

    def refresh(self) -> None:
        left = self.seconds_left()
        if self.name and self.status.is_due:
            spent = monotonic() - self.started
            parts = self._title, self.detail, "" if left is None else f"{duration(left)} left in all"
            self.status.show("  ".join(filter(None, parts)), None if left is None else spent / (spent + left))


_running: _Phases | None = None


def duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{minutes} min" if minutes < 90 else f"{minutes // 60} h {minutes % 60:02} min"


@contextmanager
def phases(work: Mapping[str, float], plain: bool = False) -> Iterator[None]:
    """Announce a run's phases, in order. Inside a larger run, that run's phases stand."""
    global _running
    if _running:
        yield
        return
    _running = _Phases(work, plain)
    try:
        yield
    finally:
        _running.status.close()
        _running = None


def begin_phase(name: str) -> None:
    if _running and name in _running.work and name != _running.name:
        _running.begin(name)


def expect(work: Mapping[str, float]) -> None:
    """Correct the work of phases that are still to come."""
    if _running:
        _running.work.update({name: amount for name, amount in work.items() if name in _running.work})


def count_work(work: float) -> None:
    if _running and not _running.counts_steps:
        _running.done += work
        _running.refresh()


def count_steps(done: int, total: int, first: int = 0) -> None:
    """The running phase has made the steps from `first` to `done`."""
    if _running and _running.name:
        expected = _running.work[_running.name]
        if not _running.counts_steps:  # a resumed run has only the rest to do
            expected = _running.work[_running.name] = expected * (total - first) / max(total, 1)
            _running.began, _running.counts_steps = monotonic(), True
        _running.done, _running.detail = expected * (done - first) / max(total - first, 1), f"step {done}/{total}"
        _running.refresh()


def time_left() -> str:
    """For a log line, which then stands in for the next plain status line."""
    left = _running.seconds_left() if _running else None
    if _running and not _running.status.is_drawn:
        _running.status.shown_at = monotonic()
    return "" if left is None else duration(left)


def track[T](items: Iterable[T], title: str | None, unit: str = "items", total: int | None = None) -> Iterator[T]:
    """Show how far a loop is, on the run's status line if there is one. No title shows nothing."""
    run, status = _running, _Status()
    total = len(items) if isinstance(items, Sized) else total
    try:
        for count, item in enumerate(items):
            if title and (run or status.is_due):
                text = f"{title}: {count:,}{f'/{total:,}' if total else ''} {unit}"
                if run:
                    run.detail = text
                    run.refresh()
                else:
                    status.show(text, count / total if total else None)
            yield item
    finally:
        status.close()
