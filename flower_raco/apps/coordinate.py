"""Runs a job on real sites from the coordinator's machine, through a Flower SuperLink."""

import logging
import ssl
import time
from pathlib import Path

import httpx

from flower_raco.apps.template import app_files, factory_source, with_idle_server
from flower_raco.coordinator.coordinator import Coordinator, Found
from flower_raco.coordinator.waiting import Waiting
from flower_raco.core.base.errors import UserError
from flower_raco.options import Progress
from flower_raco.run.folder import RunFolder
from flower_raco.transport.link import grid_at

log = logging.getLogger("flower_raco")

_RETRY_SECONDS = 2.0
"""The pause between attempts to reconnect to the SuperLink."""


def coordinate(
    coordinator: Coordinator[Found],
    address: str,
    certificate: Path | None,
    folder: RunFolder,
    waiting: Waiting,
    progress: Progress,
) -> Found:
    """Carry out a training run or query on real sites, resuming from any checkpoint in `folder`.

    If the connection to the SuperLink is lost, this reconnects and resumes from the checkpoint, at
    no extra privacy cost.

    Args:
        coordinator: The training run or query to carry out.
        address: The SuperLink's address, as HOST:PORT.
        certificate: A PEM file with the certificate of the SuperLink or of its authority.
        folder: The folder for the checkpoint and the result, already locked for this run.
        waiting: How long to wait for the sites. Its `timeout` also limits reconnecting.
        progress: Called as `progress(finished_rounds, total_rounds)`.

    Returns:
        The coordinator's result: a trained run, or the answer to a query.

    Raises:
        UserError: If the certificate is invalid, the first connection fails, or the SuperLink
            stays unreachable for longer than the timeout.
    """
    job, roots = coordinator.job, _read_certificate(certificate)
    app = app_files("app", job.to_toml(), simulation=False, network=job.model.family.uses_torch)
    app |= factory_source(job.model.factory)
    lost_at, has_joined = None, False

    def on_progress(done: int, rounds: int) -> None:
        nonlocal lost_at
        lost_at = None
        progress(done, rounds)

    while True:
        try:
            with grid_at(address, roots, lambda: with_idle_server(app)) as grid:
                has_joined = True
                return coordinator.run(grid, waiting, folder, progress=on_progress)
        except httpx.HTTPError as error:
            if lost_at is None and has_joined:
                log.warning("lost the SuperLink (%s); trying again", _cause(error))
            lost_at = lost_at or time.monotonic()
            if not has_joined or time.monotonic() - lost_at > waiting.timeout:
                raise UserError(f"cannot use the SuperLink at {address}: {_cause(error)}") from None
        if waiting.on_wait:
            waiting.on_wait("the SuperLink")
        time.sleep(_RETRY_SECONDS)


def _read_certificate(certificate: Path | None) -> bytes | None:
    """Return the contents of a certificate file, after checking that it is in PEM format."""
    if certificate is None:
        return None
    try:
        ssl.create_default_context(cadata=certificate.read_text(encoding="ascii"))
    except (ValueError, ssl.SSLError):
        raise UserError(f"{certificate} is not a certificate in PEM format") from None
    return certificate.read_bytes()


def _cause(error: httpx.HTTPError) -> str:
    """Describe a failed HTTP request in a few words."""
    if isinstance(error, httpx.HTTPStatusError):
        return f"it answered {error.response.status_code} to {error.request.url.path}"
    return str(error) or type(error).__name__
