"""The commands of `search`. Results go to standard output; progress, logs and errors go to standard error.

Each command imports its dependencies itself, which keeps start-up fast.
"""

import json
import logging
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import search
from search.system.memory import reduce_gc_frequency

if TYPE_CHECKING:
    from search.storage.results import Results
    from search.system.cache import CacheEntry

logger = logging.getLogger(__name__)

_MAX_COMPARED_RUNS = 8

app = typer.Typer(
    help="Finds the variants of a convolutional network with the best accuracy for their measured latency.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _configure_logging(context: typer.Context, is_verbose: bool) -> bool:
    """Log to standard error until the command ends. The option may come both before and after the command."""
    if is_verbose:
        from search.system.logs import is_logging_to_stderr, log_to_stderr

        if not is_logging_to_stderr():
            context.find_root().with_resource(log_to_stderr())
    return is_verbose


StudyArgument = Annotated[Path, typer.Argument(metavar="STUDY", help="A study file.")]
RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run's directory, such as runs/resnet18.")]
OverridesOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the study.")
]
AddressOption = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Join this Ray cluster.")]
TimeOnOption = Annotated[
    str | None, typer.Option(metavar="HOST", help="The cluster's machine that times. [default: this one]")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
CsvOption = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
TargetOption = Annotated[int | None, typer.Option(metavar="N", help="[default: as in the study]")]
# The callback does all the work, so commands need not read the value.
VerboseOption = Annotated[
    bool,
    typer.Option("--verbose", "-v", callback=_configure_logging, help="Log stages and fallbacks to standard error."),
]


@app.callback()
def accept_global_options(verbose: VerboseOption = False) -> None:
    pass


@app.command("run")
def run_study(
    study: StudyArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run's directory. [default: runs/<study>]")
    ] = None,
    trials: Annotated[int | None, typer.Option(metavar="N", help="New plans in all, in place of the study's.")] = None,
    time: Annotated[str | None, typer.Option(metavar="30m", help="Time in all, in place of the study's.")] = None,
    max_drop: Annotated[
        str | None, typer.Option(metavar="POINTS", help="Search only within this drop from the best dense model.")
    ] = None,
    min_speedup: Annotated[str | None, typer.Option(metavar="X", help="Search only at this speedup and above.")] = None,
    overrides: OverridesOption = None,
    address: AddressOption = None,
    time_on: TimeOnOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Run a study. The same command again resumes it, and a larger budget extends it."""
    start_time = monotonic()
    from search.cli import output
    from search.cli.signals import handle_signals
    from search.storage.run_directory import RUN_FILE, get_default_run_path

    # Absolute, because the user's code may change the working directory.
    run_path = (out or get_default_run_path(study)).expanduser().absolute()

    def on_interrupt() -> None:
        try:
            if (run_path / RUN_FILE).exists():
                output.print_front(search.front(run_path))
        finally:
            _print_resume_command()

    with handle_signals(on_interrupt):
        results = search.run(
            study,
            out,
            trials,
            time,
            overrides or (),
            address=address,
            time_on=time_on,
            max_drop=max_drop,
            min_speedup=min_speedup,
            start_time=start_time,
        )
    output.print_run_summary(results)


@app.command("check")
def check_study(
    study: StudyArgument, overrides: OverridesOption = None, as_json: JsonOption = False, verbose: VerboseOption = False
) -> None:
    """Validate a study, and list its layers with their cost and choices. Trains nothing."""
    from search.cli import output

    with _show_status() as on_progress:
        report = search.check(study, overrides or (), on_progress=on_progress)
    if as_json:
        _print_json(report)
    else:
        output.print_check(report)


@app.command("front")
def show_front(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="A run's directory, or up to 8 to compare.")],
    everything: Annotated[bool, typer.Option("--all", help="Every trial, and not only the front.")] = False,
    as_json: JsonOption = False,
    as_csv: CsvOption = False,
    by: Annotated[Literal["family"] | None, typer.Option(help="A front for each family, at equal training.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw it, as .png, .svg or .pdf.")] = None,
) -> None:
    """Show a run's front of accuracy against speedup, or compare several."""
    from search.cli import output

    _check_single_format(as_json, as_csv)
    by_family = by == "family"
    if by_family and len(runs) > 1:
        raise typer.BadParameter("--by takes one run")
    if len(runs) > _MAX_COMPARED_RUNS:
        raise typer.BadParameter(f"compare at most {_MAX_COMPARED_RUNS} runs")
    results_by_run = {str(run): search.front(run) for run in runs}
    first_results = results_by_run[str(runs[0])]
    if plot:
        search.plot(runs, plot)
    if as_json and len(runs) > 1:
        _print_json({name: results.as_dict(everything) for name, results in results_by_run.items()})
    elif as_json:
        _print_front_json(first_results, everything, by_family)
    elif as_csv:
        _print_front_csv(results_by_run, everything, by_family)
    elif by_family:
        output.print_family_fronts(first_results)
    elif len(runs) > 1:
        output.print_comparison(results_by_run, everything)
    else:
        output.print_front(first_results, everything)


@app.command("show")
def show_trial(
    run: RunArgument, trial: Annotated[int, typer.Argument(metavar="TRIAL")], as_json: JsonOption = False
) -> None:
    """Explain one trial, layer by layer."""
    from search.cli import output

    description = search.show(run, trial)
    if as_json:
        _print_json(description)
    else:
        output.print_trial(description)


@app.command("report")
def write_report(run: RunArgument) -> None:
    """Write a run's report.html again. A search does this by itself as it goes."""
    print(search.report(run))


@app.command("train")
def train_trial(
    run: RunArgument,
    trial: Annotated[int, typer.Option(metavar="N", help="The trial to start from.")],
    images: Annotated[int | None, typer.Option(metavar="N", help="[default: four times what it has had]")] = None,
    address: AddressOption = None,
    time_on: TimeOnOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Train a plan for longer, and the dense model as far. The result joins the run."""
    from search.cli import output
    from search.cli.signals import handle_signals

    with handle_signals(_print_resume_command):
        point = search.train(run, trial, images, address=address, time_on=time_on)
    output.print_front(search.front(run))
    print(f"\nTrial {trial} is now trial {point.trial}: {point.format_score()} after {point.train_images:,} images.")


@app.command("export")
def export_points(
    run: RunArgument,
    to: Annotated[Path, typer.Option(metavar="DIR", help="A new directory.")],
    trial: Annotated[int | None, typer.Option(metavar="N", help="This trial.")] = None,
    max_drop: Annotated[
        str | None,
        typer.Option(
            metavar="POINTS",
            help="The fastest within this drop from the best dense model, allowing for validation noise.",
        ),
    ] = None,
    min_speedup: Annotated[str | None, typer.Option(metavar="X", help="The most accurate this much faster.")] = None,
    max_latency: Annotated[str | None, typer.Option(metavar="2ms", help="The most accurate within this time.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="The whole front, in a directory each.")] = False,
    size: Annotated[
        str | None, typer.Option(metavar="N|HxW", help="Rebuild it for this input size. [default: as in the run]")
    ] = None,
    verbose: VerboseOption = False,
) -> None:
    """Export a point for deployment: by default, the best within the run's limits, or the fastest within 1 point."""
    from search.cli import deployment_output, output
    from search.cli.signals import handle_signals

    with handle_signals(lambda: print("Stopped before the export was finished.", file=sys.stderr)):
        manifests = search.export(run, to, trial, max_drop, min_speedup, max_latency, everything, size)
    is_selected_by_drop = not everything and trial is None and min_speedup is None and max_latency is None
    if is_selected_by_drop:
        is_resized = any("resized_from" in manifest for manifest in manifests.values())
        output.print_selection(search.front(run), max_drop, is_resized)
    for directory, manifest in manifests.items():
        deployment_output.print_export(directory, manifest)


@app.command("compile")
def compile_library(
    export: Annotated[Path, typer.Argument(metavar="EXPORT|RUN", help="An export, or a run.")],
    to: Annotated[Path, typer.Option(metavar="DIR", help="A new directory.")],
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="The prefix of the files and functions.")] = "net",
    target: Annotated[str | None, typer.Option(metavar="x86-64|aarch64", help="[default: this machine's]")] = None,
    threads: Annotated[
        int | None, typer.Option(metavar="N", help="The threads that can share one call. [default: 1, or a run's own]")
    ] = None,
    kernels: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only these kernels, such as avx2. [default: all]")
    ] = None,
    sample_images: Annotated[
        int, typer.Option(metavar="N", help="Put N validation images in a run's program, to time its gated points.")
    ] = 0,
    as_json: JsonOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Compile an export to a C library that needs no Python, or a run to a program that times its front."""
    from search.cli import deployment_output
    from search.cli.signals import handle_signals

    with handle_signals(lambda: print("Stopped before compiling was finished.", file=sys.stderr)):
        summary = search.compile(export, to, name, target, threads, kernels or (), sample_images)
    if as_json:
        _print_json(summary)
    elif "trials" in summary:
        deployment_output.print_benchmark_program(export, to, summary)
    else:
        deployment_output.print_library(to, summary)


@app.command("predict")
def predict_images(
    export: Annotated[Path, typer.Argument(metavar="DIR", help="An export.")],
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE...", help="Files, or directories of them.")],
    top: Annotated[int, typer.Option(metavar="N", help="The likeliest classes to list.")] = 1,
    to: Annotated[Path, typer.Option(metavar="DIR", help="Where a segmenter's masks are written.")] = Path("masks"),
    as_json: JsonOption = False,
    as_csv: CsvOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Label images with an export."""
    from search.cli import deployment_output
    from search.reporting.csv_output import format_predictions_csv

    _check_single_format(as_json, as_csv)
    predictions = search.predict(export, images, top, to)
    if as_csv:
        print(format_predictions_csv(predictions), end="")
    elif as_json:
        _print_json(predictions)
    else:
        deployment_output.print_predictions(predictions)


@app.command("bench")
def benchmark_directory(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="An export, or a run.")],
    threads: TargetOption = None,
    batch: TargetOption = None,
    images: Annotated[list[Path] | None, typer.Option(metavar="PATH", help="What an export is timed on.")] = None,
    timings: Annotated[
        Path | None, typer.Option(metavar="FILE", help="What the program of `search compile RUN` printed on a device.")
    ] = None,
    as_json: JsonOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Time an export, or a run's whole front, on this machine. With --timings, show the front on a device."""
    from search.cli import deployment_output, output

    result = search.bench(directory, threads, batch, images or (), timings)
    if as_json:
        _print_json(result if isinstance(result, dict) else result.as_dict(everything=True))
    elif isinstance(result, dict):
        deployment_output.print_export_timings(result)
    elif timings:
        output.print_device_front(result, search.front(directory))
    else:
        output.print_retimed_front(result, search.front(directory))


@app.command("cache")
def manage_cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove the entries that no search is using.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List the cached images, tables and downloads, or remove them."""
    from search.system.cache import get_cache_root

    removed_entries = search.clear_cache() if clear else []
    entries = search.list_cache()
    if as_json:
        _print_json({"entries": _dump_cache_entries(entries), "removed": _dump_cache_entries(removed_entries)})
        return
    if clear:
        print(f"Removed: {_summarize_cache_entries(removed_entries)}")
    print(f"{get_cache_root()}: {_summarize_cache_entries(entries)}")
    for entry in entries:
        name = str(entry.path.relative_to(get_cache_root()))
        last_used = "in use" if entry.in_use else f"{datetime.fromtimestamp(entry.last_used):%Y-%m-%d %H:%M}"
        print(f"  {name:<36}{entry.size_bytes / 1e6:>10,.1f} MB  {last_used}")


@app.command("schema")
def print_schema() -> None:
    """Print the study file's JSON Schema, for editors."""
    from search.config.json_schema import build_study_schema

    _print_json(build_study_schema())


@app.command("init")
def write_example(
    example: Annotated[
        str, typer.Argument(help="Such as resnet18, offline, locate, lcnn, lbcnn or lccl.")
    ] = "resnet18",
) -> None:
    """Write a commented example study here."""
    path = search.init(example)
    print(f"Wrote {path}. Next: search run {path}")


def main() -> None:
    """Run the command line. ConvSearchError and OSError are printed without a traceback; any other error is a bug."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    reduce_gc_frequency()
    try:
        app()
    except Exception as error:
        from layers.errors import ConvSearchError
        from search.system.escaping import escape_controls

        if not isinstance(error, ConvSearchError | OSError):
            raise
        sys.exit(escape_controls(str(error)))


def _check_single_format(as_json: bool, as_csv: bool) -> None:
    if as_json and as_csv:
        raise typer.BadParameter("choose one of --json and --csv")


def _print_json(content: Any) -> None:
    print(json.dumps(content, indent=1))


def _print_front_json(results: "Results", everything: bool, by_family: bool) -> None:
    content = results.as_dict(everything)
    if by_family:
        content["by_family"] = {name: list(map(asdict, points)) for name, points in results.by_family().items()}
    _print_json(content)


def _print_front_csv(results_by_run: dict[str, "Results"], everything: bool, by_family: bool) -> None:
    from search.reporting.csv_output import format_points_csv

    runs = {}
    for name, results in results_by_run.items():
        if by_family:
            points = [point for front in results.by_family().values() for point in front]
        else:
            points = results.trials if everything else results.front
        runs[name] = (points, results)
    print(format_points_csv(runs), end="")


def _print_resume_command() -> None:
    sys.stdout.flush()
    print(f"Stopped. The same command resumes the run: {shlex.join(['search', *sys.argv[1:]])}", file=sys.stderr)


@contextmanager
def _show_status() -> Iterator[Callable[[str], None]]:
    """Yield a function that replaces a transient status line on a terminal, or with --verbose logs the status."""
    from rich.console import Console
    from rich.text import Text

    from search.system.escaping import escape_controls
    from search.system.logs import is_logging_to_stderr

    if is_logging_to_stderr():
        yield lambda text: logger.info("%s", text)
    else:
        with Console(stderr=True).status("Reading the study") as status:
            yield lambda text: status.update(Text(escape_controls(text)))


def _dump_cache_entries(entries: list["CacheEntry"]) -> list[dict[str, Any]]:
    return [asdict(entry) | {"path": str(entry.path)} for entry in entries]


def _summarize_cache_entries(entries: list["CacheEntry"]) -> str:
    noun = "entry" if len(entries) == 1 else "entries"
    return f"{len(entries)} {noun}, {sum(entry.size_bytes for entry in entries) / 1e6:,.1f} MB"
