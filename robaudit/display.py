"""What the commands show while they work. Results go to stdout, and the rest to stderr."""

from datetime import timedelta
from time import monotonic
from typing import TYPE_CHECKING, Self

from rich import progress
from rich.console import Console
from rich.table import Column
from rich.text import Text

from robaudit.reports.phrases import printable, radius
from robaudit.results.binomial import fraction
from robaudit.runner.run import Watcher

if TYPE_CHECKING:
    from robaudit.runner.check import Checkup
    from robaudit.runner.reverify import Verification

_PLAIN_INTERVAL = 15  # seconds between progress lines in a log
_PROBLEMS_SHOWN = 20


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit with 1, which here means a failed gate."""
        self.quiet = True


def show(*parts: object, style: str = "", stderr: bool = False) -> None:
    """Strings stay text, and are not wrapped, so that paths in them can be copied."""
    _print(_Console(stderr=stderr), *parts, style=style)


def _print(console: Console, *parts: object, style: str = "") -> None:
    for part in parts:
        if isinstance(part, str):
            console.print(Text("\n".join(map(printable, part.split("\n"))), style), soft_wrap=True)
        else:
            console.print(part)


class Display(Watcher):
    """A bar on a terminal. Elsewhere, a line now and then."""

    def __init__(self) -> None:
        self._console = _Console(stderr=True)
        title = Column(no_wrap=True, max_width=36)  # a long name must leave room for the time
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False, table_column=title),
            progress.BarColumn(bar_width=None, table_column=Column(ratio=1)),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.fields[unit]}"),
            console=self._console,
            transient=True,
            expand=True,
            refresh_per_second=4,
            speed_estimate_period=600,
            disable=not self._console.is_interactive,
        )
        self._bar.add_task("Loading", total=None, unit="")
        (self._task,) = self._bar.tasks
        self._last_line = monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def note(self, text: str) -> None:
        _print(self._console, text, style="dim")

    def prepare(self, title: str) -> None:
        """This time says nothing of how fast samples go, so `begin` starts the clock afresh."""
        self._bar.reset(self._task.id, description=f"Checking {printable(title)}")
        if self._bar.disable:
            self.note(f"{title}: loading and checking the model")

    def begin(self, title: str, done: int, total: int) -> None:
        title = printable(title)
        self._bar.reset(self._task.id, description=title, completed=done, total=total, unit="left")
        self._bar.advance(self._task.id, 0)  # the first point from which speed is estimated
        if done:
            self.note(f"{title}: {done:,} of {total:,} samples are done already")
        elif self._bar.disable:
            self.note(f"{title}: auditing {total:,} samples")

    def advance(self, samples: float) -> None:
        task = self._task
        self._bar.advance(task.id, samples)
        if self._bar.disable and monotonic() - self._last_line > _PLAIN_INTERVAL:
            self._last_line = monotonic()
            seconds = task.time_remaining
            left = f", about {timedelta(seconds=seconds)} left" if seconds else ""
            self.note(f"{task.description}: {task.percentage:.0f}%{left}")


def show_checkup(checkup: Checkup) -> None:
    if checkup.error:
        show(f"{checkup.name}: error: {checkup.error}", style="red")
        return
    show(f"{checkup.name}: clean accuracy {fraction(checkup.correct, checkup.looked_at)}")
    for finding in checkup.findings:
        show(f"  {finding.code}: {finding.message}", style="yellow")
    if checkup.trusted:
        show("  The model and its gradients are fit to audit.", style="green")
    else:
        show("  Inconclusive: an audit could not trust its search on this model.", style="red")


def show_verification(result: Verification) -> None:
    audit, problems = result.audit, result.problems
    text = f"{audit.name}, {audit.norm.title()} {radius(audit.epsilon)}: "
    text += f"{result.confirmed:,} counterexamples confirmed"
    if result.not_kept:
        text += f"; {result.not_kept:,} were not kept (runtime.save), so cannot be replayed"
    show(text, style="red" if problems else "green")
    show(*(f"  {problem}" for problem in problems[:_PROBLEMS_SHOWN]))
    if len(problems) > _PROBLEMS_SHOWN:
        show(f"  and {len(problems) - _PROBLEMS_SHOWN:,} more problems")
