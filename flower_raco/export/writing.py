"""Writing a run's ONNX file. This module loads without the optional `onnx` package."""

from importlib.util import find_spec
from os import PathLike
from pathlib import Path

from flower_raco.core.base.errors import UserError
from flower_raco.core.base.files import write_atomically
from flower_raco.run.folder import REPORT, RunFolder
from flower_raco.run.run import Run


def export_onnx(run: Run, path: str | PathLike[str]) -> None:
    """Write the run's encoding, model and calibration as one ONNX file.

    It warns if the run has no calibration for a `risk` output, or if an input had to be renamed.
    """
    if find_spec("onnx") is None:
        raise UserError('exporting needs the onnx package: pip install "flower-raco[onnx]"')
    from flower_raco.export.model import model_of

    try:
        _require_free(file := Path(path))
        write_atomically(file, model_of(run).SerializeToString())
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def _require_free(file: Path) -> None:
    """Refuse to replace what is not a plain file, or anything but an export in a run's folder."""
    if not file.exists():
        return
    if not file.is_file():
        raise UserError(f"{file} is not a file; name one, such as model.onnx")
    for each in (file, file.resolve()):
        in_a_run = (each.parent / REPORT).exists() or RunFolder(each.parent).checkpoint.exists()
        if in_a_run and each.suffix != ".onnx":
            raise UserError(f"{file} belongs to a run; choose another name, such as model.onnx")
