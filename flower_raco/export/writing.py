"""Write a run's ONNX file. This module can be imported without the optional `onnx` package."""

from importlib.util import find_spec
from os import PathLike
from pathlib import Path

from flower_raco.core.base.errors import UserError
from flower_raco.core.base.files import write_atomically
from flower_raco.run.folder import REPORT, RunFolder
from flower_raco.run.run import Run


def export_onnx(run: Run, path: str | PathLike[str]) -> None:
    """Write a finished run as one ONNX file: its feature encoding, its model and its calibration.

    The file takes one input for each raw column, and its outputs agree with `Run.predict`. A
    warning is issued if a classifier has no calibration, so that the file lacks the output `risk`
    (the calibrated probability), or if an input cannot have its column's name.

    Args:
        run: A finished run with a built-in kind of model.
        path: The file to write. An existing file is replaced, unless it is part of a saved run.

    Raises:
        UserError: If the `onnx` package is missing, the model or one of its columns cannot be
            exported, or the file cannot be written.

    Examples:
        >>> import pathlib, tempfile
        >>> import onnx
        >>> from flower_raco import export_onnx, fit, load_adult
        >>> columns = {"age": {"min": 17, "max": 90}, "education_num": {"min": 1, "max": 16}}
        >>> job = {
        ...     "data": {"label": "income", "classes": ["<=50K", ">50K"], "columns": columns},
        ...     "privacy": {"epsilon": 1.0, "delta": 1e-5},
        ... }
        >>> run = fit(job, load_adult()[0], seed=0)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "model.onnx")
        ...     export_onnx(run, path)
        ...     graph = onnx.load(path).graph
        >>> [each.name for each in graph.input]
        ['age', 'education_num']
        >>> [each.name for each in graph.output]
        ['prediction', 'probabilities', 'risk', 'scores']
    """
    if find_spec("onnx") is None:
        raise UserError('exporting needs the onnx package: pip install "flower-raco[onnx]"')
    from flower_raco.export.model import model_of

    try:
        _require_replaceable(Path(path))
        write_atomically(Path(path), model_of(run).SerializeToString())
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def _require_replaceable(file: Path) -> None:
    """Refuse to overwrite anything but a regular file, or a non-ONNX file in a run's folder."""
    if not file.exists():
        return
    if not file.is_file():
        raise UserError(f"{file} is not a file; give a file name, such as model.onnx")
    for each in (file, file.resolve()):
        in_a_run = (each.parent / REPORT).exists() or RunFolder(each.parent).checkpoint.exists()
        if in_a_run and each.suffix != ".onnx":
            raise UserError(f"{file} belongs to a run's folder; use a new name, such as model.onnx")
