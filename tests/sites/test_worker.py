"""A worker flushes subnormal numbers in all its threads, and is warm before its first round."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from flower_raco.core.privacy.refusal import Code
from flower_raco.core.records.records import Records
from flower_raco.core.site import deadlines, worker
from flower_raco.core.site.summation import Summation
from flower_raco.job.planning import make_plan

from helpers import ROOT, approve, job, make_sites, quick_job, table
from worker_pipe import Pipe

ALL, NONE = {1.0}, {0.0}


def flushed_shares():
    """The shares of subnormal results that come out as zero, in work large enough for threads."""
    small = np.full((600, 600), 1e-160)
    tensor = torch.from_numpy(small)
    results = small * small, small @ small.copy(), tensor * tensor, tensor @ tensor
    return {float(np.mean(np.asarray(each).view(np.int64) == 0)) for each in results}


def approved(folder, asked):
    paths = make_sites(folder, {"a": table(50)})
    approve(paths, asked)
    return paths["a"]


@pytest.fixture
def pipe(tmp_path, monkeypatch):
    monkeypatch.setattr(worker.signal, "signal", lambda *_: None)
    return Pipe(approved(tmp_path, quick_job()))


@pytest.fixture
def two_threads():
    """Both libraries have started a second thread, which does not flush."""
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    with threadpool_limits(2, user_api="blas"):
        assert flushed_shares() == NONE
        before = threadpool_info()
        yield
        assert (flushed_shares(), torch.get_num_threads(), threadpool_info()) == (NONE, 2, before)
    torch.set_num_threads(threads)


@pytest.fixture
def shares_in_releases(monkeypatch):
    shares, noisy_sums = set(), Summation.noisy_sums

    def watched(*given):
        sums = noisy_sums(*given)
        shares.update(flushed_shares())
        return sums

    monkeypatch.setattr(Summation, "noisy_sums", watched)
    return shares


def test_a_worker_flushes_in_every_thread(pipe, two_threads, shares_in_releases):
    pipe.work()
    assert (shares_in_releases, len(pipe.sent)) == (ALL, 1 + pipe.plan.rounds)


def test_a_timing_run_flushes_in_every_thread(two_threads, shares_in_releases):
    asked = quick_job()
    deadlines.deadlines_for(make_plan(asked, 1), asked.model.build(asked.data), 1)
    assert shares_in_releases == ALL


def test_torch_gets_one_thread_where_new_threads_do_not_inherit_the_flushing(
    pipe, two_threads, shares_in_releases, monkeypatch
):
    flush, halves = torch.set_flush_denormal, []

    def flush_after_starting_threads(mode):
        flushed_shares()
        is_supported = flush(mode)
        halves.append(0.5 in flushed_shares())
        return is_supported

    monkeypatch.setattr(torch, "set_flush_denormal", flush_after_starting_threads)
    pipe.work()
    assert shares_in_releases == ALL
    if not halves[0]:
        pytest.skip("this OpenMP hands the setting on to threads that exist already")


def test_a_worker_that_cannot_flush_answers_nothing(pipe, monkeypatch):
    monkeypatch.setattr(torch, "set_flush_denormal", lambda _: False)
    pipe.work()
    assert len(pipe.sent) == 1
    code, detail = pipe.sent[0]
    assert (code, "subnormal" in detail) == (Code.FAULT, True)


def test_a_worker_whose_blas_flushes_in_some_threads_answers_nothing(
    pipe, two_threads, monkeypatch
):
    if not any(pool.get("threading_layer") == "pthreads" for pool in threadpool_info()):
        pytest.skip("this BLAS has no threads of its own to set")
    unlimited = "flower_raco.core.site.subnormals.threadpool_limits"
    monkeypatch.setattr(unlimited, lambda *_, **__: threadpool_limits(None))
    pipe.work()
    ((code, detail),) = pipe.sent
    assert (code, "only some threads" in detail) == (Code.FAULT, True)


def test_a_worker_makes_each_release_on_one_synthetic_row_before_it_is_ready(pipe, monkeypatch):
    events, noisy_sums, load = [], Summation.noisy_sums, Records.load

    def watched(summation, release, *given):
        events.append((release.parts, len(summation.held.labels)))
        return noisy_sums(summation, release, *given)

    monkeypatch.setattr(Summation, "noisy_sums", watched)
    monkeypatch.setattr(Records, "load", lambda path: events.append("load") or load(path))
    pipe.on_send = lambda: events.append("sent")
    pipe.work()
    at_start = events[: events.index("sent")]
    assert set(at_start) == {(release.parts, 1) for release, _ in pipe.plan.releases}


def test_a_worker_that_fails_at_its_start_logs_why(pipe, monkeypatch):
    monkeypatch.setattr(Summation, "noisy_sums", lambda *_: 1 / 0)
    pipe.work()
    assert (pipe.sent, "ZeroDivisionError" in pipe.file.log.read_text()) == ([], True)


@pytest.mark.integration
def test_the_first_round_of_qop_imports_nothing(tmp_path):
    path = approved(tmp_path, job(strategy={"name": "qop"}))
    paths = [str(ROOT), str(ROOT / "tests" / "sites")]
    program = (
        f"import sys; sys.path[:0] = {paths!r}; import worker_pipe; "
        "assert 'flower_raco.core.privacy.wishart_accounting' not in sys.modules; "
        f"worker_pipe.print_late_imports({str(path)!r})"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["2"], done.stderr
