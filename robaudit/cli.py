"""The commands and their exit codes. Each imports what it needs, so that --help is quick."""

import json
import re
import shlex
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from io import TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from robaudit.errors import InputError
from robaudit.paths import is_utf8, typed_path

if TYPE_CHECKING:
    from robaudit.spec import Spec

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit codes: 0 pass or ungated, 1 fail, 2 bad spec, file or usage, 3 inconclusive, "
    "4 an error in robaudit, 130 and 143 interrupted.",
)


def _path(text: str) -> Path:
    try:
        return typed_path(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


SpecFile = Annotated[Path, Argument(parser=_path, metavar="SPEC", help="The spec, a YAML file.")]
RunDir = Annotated[
    Path, Argument(parser=_path, metavar="DIR", help="A folder that `robaudit run` wrote.")
]
Seed = Annotated[int | None, Option(metavar="N", help="In place of the spec's seed.")]
Weights = Annotated[
    Path | None,
    Option(parser=_path, help="A checkpoint, folder or quoted glob, in place of model.weights."),
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a key: threat.epsilon=4/255. Repeatable."),
]


class _Terminated(KeyboardInterrupt):
    pass


def _terminate(*details: object) -> None:
    raise _Terminated


def _command(body: Callable[..., int]) -> Callable[..., None]:
    """Whatever `body` raises, the exit code never reads as a verdict."""

    @app.command()
    @wraps(body)
    def guarded(**options: Any) -> None:
        try:
            code = body(**options)
        except KeyboardInterrupt as stop:
            code = _say("Interrupted.", 143 if isinstance(stop, _Terminated) else 130)
        except (InputError, OSError) as error:
            code = _say(f"Error: {_with_file(str(error), options.get('spec'))}", 2)
        except SystemExit as error:
            code = _say(f"Error: the spec's own code called exit({error.code}); mend that", 2)
        except BaseException:
            code = _say(f"{traceback.format_exc()}Error in robaudit itself; please report it.", 4)
        raise typer.Exit(code)

    return guarded


def _with_file(message: str, spec: Path | None) -> str:
    """What is found wrong with a key after the spec was read no longer knows its file."""
    about_key = re.match(r"(model|data|\w+processing|threat|gate|runtime)(\.\w+)*[: ]", message)
    return (
        f"{spec}: {message}"
        if spec and about_key and not message.startswith(str(spec))
        else message
    )


def _say(text: str, code: int) -> int:
    from robaudit.display import show

    with suppress(OSError):  # the log may be on the disk that is full
        show(text, stderr=True)
    return code


def _read(
    spec: Path,
    seed: int | None = None,
    weights: Path | None = None,
    settings: list[str] | None = None,
) -> Spec:
    from robaudit.runner.tuning import tune_process

    tune_process()
    from robaudit.spec_file import read_spec

    short = {
        "seed": seed,
        "model.weights": weights and json.dumps(str(weights), ensure_ascii=False),
    }
    overrides = [f"{key}={value}" for key, value in short.items() if value is not None]
    return read_spec(spec, [*(settings or []), *overrides])


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"robaudit {version('robaudit')}")
        raise typer.Exit


@app.callback()
def robaudit(
    version: Annotated[
        bool, Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Audit a PyTorch classifier's robustness. Start with `robaudit init`."""


@_command
def run(
    spec: SpecFile,
    out: Annotated[
        Path | None, Option(parser=_path, help="The run's folder. [default: runs/SPEC]")
    ] = None,
    seed: Seed = None,
    weights: Weights = None,
    settings: Settings = None,
) -> int:
    """Audit a model. The same command again resumes it."""
    from robaudit.display import Display, show
    from robaudit.reports.terminal import closing
    from robaudit.runner.run import execute

    given = [("--out", out), ("--seed", seed), ("--weights", weights)]
    options = [*given, *(("--set", setting) for setting in settings or [])]
    words = [str(word) for option in options if option[1] is not None for word in option]
    with Display() as display:
        result = execute(
            lambda: _read(spec, seed, weights, settings),
            out or Path("runs", spec.stem),
            command=shlex.join(["robaudit", "run", str(spec), *words]),
            spec_path=spec,
            watcher=display,
        )
    show(closing(result.summary, result.run))
    return result.summary.exit_code


@_command
def check(
    spec: SpecFile, seed: Seed = None, weights: Weights = None, settings: Settings = None
) -> int:
    """Check spec, model, data and gradients, with no attack."""
    loaded = _read(spec, seed, weights, settings)
    from robaudit.display import show, show_checkup
    from robaudit.runner.check import check

    codes = set()
    for checkup in check(loaded, show):
        show_checkup(checkup)
        codes.add(2 if checkup.error else 0 if checkup.trusted else 3)
    return min(codes - {0}, default=0)


@_command
def init(
    folder: Annotated[
        Path, Argument(parser=_path, metavar="[DIR]", help="Where to write.")
    ] = Path(),
    weights: Annotated[Path | None, Option(parser=_path, help="Your checkpoint.")] = None,
    data: Annotated[Path | None, Option(parser=_path, help="Your data.")] = None,
    factory: Annotated[str | None, Option(help="file.py:name, which builds your model.")] = None,
) -> int:
    """Write a working example, or a draft for your own files."""
    from robaudit.display import show
    from robaudit.starter import write_draft, write_example

    if weights and data:
        spec = shlex.quote(str(write_draft(folder, weights, data, factory)))
        show(f"Wrote {spec}. Settle each TODO in it, and then try:", f"  robaudit check {spec}")
    elif weights or data or factory:
        raise InputError("a draft needs both --weights and --data; give neither for an example")
    else:
        spec = shlex.quote(str(write_example(folder)))
        show(f"Wrote {spec}, with a model and data. Try:", f"  robaudit run {spec}")
    return 0


@_command
def verify(
    folder: RunDir,
    spec: Annotated[
        Path | None, Option(parser=_path, help="Find moved model and data files by this spec.")
    ] = None,
) -> int:
    """Replay every stored counterexample against the model."""
    from robaudit.results.store import open_run
    from robaudit.runner.tuning import tune_process

    stored = open_run(folder)
    tune_process()
    from robaudit.display import show_verification
    from robaudit.runner.reverify import reverify

    failed = False
    for result in reverify(stored, spec):
        show_verification(result)
        failed |= bool(result.problems)
    return int(failed)


@_command
def report(
    folder: RunDir,
    spec: Annotated[
        Path | None, Option(parser=_path, help="Apply this spec's gate instead.")
    ] = None,
) -> int:
    """Rebuild the reports from the stored records."""
    from robaudit.display import show
    from robaudit.reports.terminal import closing
    from robaudit.runner.run import rebuild_reports

    result = rebuild_reports(folder, spec)
    show(closing(result.summary, result.run))
    return result.summary.exit_code


@_command
def compare(
    old: Annotated[Path, Argument(parser=_path, help="The earlier run's folder.")],
    new: Annotated[Path, Argument(parser=_path, help="The later run's folder.")],
) -> int:
    """Show two runs side by side, paired by sample."""
    from robaudit.display import show
    from robaudit.reports.terminal import comparison
    from robaudit.results.compare import compare
    from robaudit.results.store import open_run

    show(comparison(compare(open_run(old), open_run(new))))
    return 0


@_command
def schema() -> int:
    """Print the spec's JSON Schema, for editors."""
    from robaudit.spec_file import json_schema

    print(json.dumps(json_schema(), indent=2))
    return 0


def main() -> None:
    signal.signal(signal.SIGTERM, _terminate)
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names must print in any locale
    if odd := [word for word in sys.argv[1:] if not is_utf8(word)]:
        sys.exit(_say(f"Error: {odd[0]!a} is not UTF-8; choose another name", 2))
    app(prog_name="robaudit")
