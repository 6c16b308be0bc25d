"""`flower-raco export`."""

from pathlib import Path
from typing import Annotated

from flower_raco.cli.console import RunDir, option, tell


def export(
    folder: RunDir, onnx: Annotated[Path, option("FILE", "The ONNX file to write.", "--onnx")]
) -> None:
    """Write the model, with its encoding and calibration, for use without this package."""
    from flower_raco.export.writing import export_onnx
    from flower_raco.run.run import Run

    export_onnx(Run.load(folder), onnx)
    tell(f"Wrote {onnx}.")
