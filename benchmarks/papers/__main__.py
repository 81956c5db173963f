"""Checks the three papers' claims on CIFAR-10, and writes tables.md and transfer.png.

    python -m benchmarks.papers CIFAR_DIRECTORY [--out runs/papers] [--scale 1]

The same command resumes. It ends with a timing, so leave the machine otherwise idle.
"""

from pathlib import Path

import typer
from matplotlib.figure import Figure

from benchmarks.papers import lbc, lccl, lcnn
from benchmarks.papers.experiment import run_experiments
from benchmarks.papers.workspace import Workspace


def draw_transfer_plot(workspace: Workspace) -> None:
    figure = Figure((5.5, 3.4), dpi=130, layout="constrained")
    axes = figure.subplots()
    image_counts = [fraction * lcnn.TRAIN_IMAGES * workspace.scale for fraction in lcnn.CURVE_FRACTIONS]
    for copied, curves in lcnn.read_transfer_curves(workspace).items():
        axes.plot(image_counts, curves.mean(0), "o-", label="ResNet-10's, frozen" if copied else "its own, learned")
        axes.fill_between(image_counts, curves.min(0), curves.max(0), alpha=0.2)
    axes.set(xlabel="training images", ylabel="test accuracy (%)", title="A lookup ResNet-18 on CIFAR-10")
    axes.legend(title="Dictionaries")
    figure.savefig(workspace.directory / "transfer.png")


def main(images: Path, out: Path = Path("runs/papers"), scale: float = 1) -> None:
    workspace = Workspace(out if scale == 1 else out.with_name(f"{out.name}-{scale:g}"), scale)
    workspace.decode_images(images)
    # Each stage loads models that an earlier stage saved.
    run_experiments(workspace, [*lccl.FIRST_STAGE, *lcnn.FIRST_STAGE, *lbc.FIRST_STAGE])
    run_experiments(workspace, [*lccl.SECOND_STAGE, *lcnn.SECOND_STAGE, *lbc.SECOND_STAGE])
    run_experiments(workspace, lccl.THIRD_STAGE)
    run_experiments(workspace, lccl.TIMING_STAGE, worker_count=1)
    text = "\n".join([*lcnn.format_tables(workspace), *lbc.format_tables(workspace), *lccl.format_tables(workspace)])
    (workspace.directory / "tables.md").write_text(text, "utf-8")
    draw_transfer_plot(workspace)
    print(text)


if __name__ == "__main__":
    typer.run(main)
