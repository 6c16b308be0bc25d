"""Noise, masks, updates and messages of millions of entries, which threads take block by block."""

import json
import threading

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from flwr.app import ConfigRecord
from scipy import stats

from flower_raco import RaCO
from flower_raco.coordinator.rounds import noisy_total, real_values
from flower_raco.coordinator.waiting import SiteError
from flower_raco.core.base import blocks, exact
from flower_raco.core.base.arrays import pack, unpack
from flower_raco.core.models.model import NetworkSignature
from flower_raco.core.privacy import noise
from flower_raco.core.privacy.ledger import RoundRequest
from flower_raco.core.privacy.masks import MaskKey
from flower_raco.core.privacy.plan import Part, Release
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.privacy.refusal import Refusal
from flower_raco.core.site.protocol import Envelope, read_broadcast
from flower_raco.core.statistics.broadcast import Broadcast, arrays_in
from flower_raco.job.planning import make_plan
from flower_raco.simulation.sites import MemoryLedger
from flower_raco.strategies.adaptive_clipping import AdaptiveSettings
from flower_raco.strategies.descent.optimizer import Optimizer

from helpers import DeployedGrid, make_sites, quick_job, table

LONG = blocks.STRETCH + blocks.BLOCK + 11
PARTS = [Part(statistic="clip_count", share=0.01), Part(statistic="gradient", share=0.99)]
STEP = Release(name="step", parts=PARTS, noise_multiplier=2.0)


@pytest.fixture(scope="module")
def plan():
    network = NetworkSignature(size=LONG - 1, digest="0" * 64)
    return make_plan(quick_job(), 1).model_copy(update={"network": network})


def noised(plan, sums, ahead=False):
    with noise.noise_stream(plan, STEP, 1.0, Randomness.for_use(0), ahead=ahead) as stream:
        return [noise.add_noise(sums, plan, STEP, 1.0, stream) for _ in range(2)]


def test_normal_draws_are_as_near_to_box_mullers_as_the_accounting_assumes():
    class Extremes(Randomness):
        """Its words start at both ends of every sector of the circle."""

        def words(self, count):
            words = super().words(count)
            if count == pairs:
                words[: 2**14] = np.arange(2**14, dtype=np.uint64) << np.uint64(50)
                words[2**14 : 2**15] = words[: 2**14] - np.uint64(1)
            return words

    pairs, twin = 50_000, Extremes(bytes(32))
    radius = np.sqrt(2 * twin.exponential(pairs).astype(np.longdouble))
    angle = 8 * np.arctan(np.longdouble(1)) * twin.uniform(pairs)
    found = Extremes(bytes(32)).normal(2 * pairs).reshape(2, -1) / radius
    assert np.hypot(found[0] - np.cos(angle), found[1] - np.sin(angle)).max() < 2.0**-49


def test_long_noise_has_its_law_in_every_block_and_no_block_repeats_another(plan):
    first, second = noised(plan, np.full(LONG, round(7.25 / exact.UNIT)), ahead=True)
    drawn = [real_values(each, plan, STEP, 1.0)[1:] - 7.25 for each in (first, second)]
    rows = [each[at : at + blocks.BLOCK] for each in drawn for at in blocks.BLOCK * np.arange(5)]
    assert np.std(rows, axis=1) == pytest.approx(2 / 0.99**0.5, rel=0.01)
    assert abs(np.mean(rows, axis=1)).max() < 0.025
    assert abs(stats.kurtosis(rows, axis=None)) < 0.02
    assert abs(np.corrcoef(rows) - np.eye(10)).max() < 0.012


def test_seeded_noise_depends_neither_on_the_cores_nor_on_when_it_is_drawn(plan, monkeypatch):
    found = []
    for cores, ahead in [(1, False), (1, True), (5, False), (5, True)]:
        monkeypatch.setattr(blocks.os, "cpu_count", lambda cores=cores: cores)
        found.append(noised(plan, np.arange(LONG), ahead))
    assert all(np.array_equal(each, found[0]) for each in found)


def test_no_thread_outlives_a_round_that_fails(plan):
    before = set(threading.enumerate())
    stream = noise.noise_stream(plan, STEP, 1.0, Randomness.for_use(0), ahead=True)
    with pytest.raises(ZeroDivisionError), stream:
        _ = 1 / 0
    assert set(threading.enumerate()) <= before


def test_a_long_mask_is_one_chacha20_stream():
    keys = sorted((MaskKey(bytes([n]) * 32) for n in (1, 2)), key=lambda key: key.public)
    cipher = Cipher(algorithms.ChaCha20(keys[0]._stream_key(keys[1].public, b""), bytes(16)), None)
    stream, words = (
        np.frombuffer(cipher.encryptor().update(bytes(8 * LONG)), "<i8"),
        np.arange(LONG),
    )
    np.testing.assert_array_equal(keys[0].mask(words, [keys[1].public], b""), words + stream)
    np.testing.assert_array_equal(keys[1].mask(words, [keys[0].public], b""), words - stream)


def test_long_replies_add_up_and_one_impossible_entry_is_refused(plan):
    ticks = np.arange(LONG)
    replies = {"a": (ticks + 2**62).tobytes(), "b": (ticks - 2**62).tobytes()}
    expected = 2 * ticks * np.array([1 / 2] + [1 / 8] * (LONG - 1))  # Deviations of 10 and 2.01.
    np.testing.assert_array_equal(noisy_total(replies, plan, STEP, Randomness(bytes(32))), expected)
    ticks[-1] = -(2**60)
    with pytest.raises(SiteError, match="do not add up"):
        noisy_total({"a": ticks.tobytes()}, plan, STEP, Randomness(bytes(32)))


@pytest.mark.parametrize(("name", "peer"), [("sgd", torch.optim.SGD), ("adam", torch.optim.AdamW)])
def test_a_long_update_is_torchs(name, peer):
    settings = AdaptiveSettings(
        optimizer=name, momentum=0.9, learning_rate=0.1, steps=3, average=0.6, schedule="constant"
    )
    start, *gradients = np.random.default_rng(0).normal(size=(4, LONG))
    ours, weights, iterates = Optimizer(settings, start), torch.tensor(start), []
    options = {"momentum": 0.9, "nesterov": True} if name == "sgd" else {"betas": (0.9, 0.99)}
    theirs = peer([weights], lr=0.1, weight_decay=0, **options)
    for gradient in gradients:
        ours.move(ours.direction(gradient))
        weights.grad = torch.tensor(gradient)
        theirs.step()
        iterates.append(weights.numpy().copy())
    assert abs(ours.average - np.mean(iterates[1:], axis=0)).max() < 1e-12


def test_a_long_request_arrives_whole_and_is_checked_to_its_last_entry(plan):
    parameters = np.arange(LONG - 1.0)
    sent = Envelope(b"{}", Broadcast(parameters, clip=3.0).to_body())
    content = sent.to_content()
    arrived = Envelope.from_content(content)
    assert arrived.digest == sent.digest
    np.testing.assert_array_equal(read_broadcast(arrived.body, plan).parameters, parameters)

    last = f"flower-raco {len(content) - 1}"
    content[last] = ConfigRecord(
        {"body": content[last]["body"][:-24] + b"\xff" * 8 + sent.body[-16:]}
    )
    changed = Envelope.from_content(content)
    assert changed.digest != sent.digest
    with pytest.raises(Refusal, match="'parameters' is out of range"):
        read_broadcast(changed.body, plan)


def test_a_request_has_the_bytes_that_safetensors_writes():
    broadcast = Broadcast(np.arange(6.0).reshape(2, 3).T, clip=2.0, row_norm=5.0)
    expected = {"parameters": broadcast.parameters, "clip": 2.0, "row_norm": 5.0}
    written = pack(expected | {"temperature": 1.0, "sharpness": 1.0})
    assert broadcast.to_bytes() == written
    np.testing.assert_equal(arrays_in(written), unpack(written))


@pytest.mark.parametrize(
    "second",
    [
        {"data_offsets": [0, 8]},
        {"data_offsets": [16, 24]},
        {"data_offsets": [-8, 0]},
        {"shape": [2], "data_offsets": [8, 24]},
        {"shape": [0], "data_offsets": [8, 8]},
        {"shape": [-1]},
        {"shape": [0, 2**39, 2**39], "data_offsets": [8, 8]},
        {"dtype": "I64"},
    ],
)
def test_an_index_that_does_not_describe_the_body_is_refused(second):
    def body(**changes):
        first = {"dtype": "F64", "shape": [], "data_offsets": [0, 8]}
        text = json.dumps({"a": first, "b": first | {"data_offsets": [8, 16]} | changes}).encode()
        return len(text).to_bytes(8, "little") + text + np.array([1.0, 2.0]).tobytes()

    assert arrays_in(body()) == {"a": 1, "b": 2}
    with pytest.raises(ValueError, match=r"array|index|validation"):
        arrays_in(body(**second))


def test_a_ledger_in_memory_keeps_each_sites_first_reply():
    ledger, plan = MemoryLedger(), make_plan(quick_job(), 2)
    turns = [RoundRequest("0", s, ledger.enrol("0", s, plan), 1, b"", b"asked") for s in "ab"]
    for turn in turns:
        assert ledger.repeat(turn) is None
        ledger.begin(turn)
        assert ledger.record(turn, turn.site.encode()) == turn.site.encode()
    assert [ledger.record(turn, b"new noise") for turn in turns] == [b"a", b"b"]
    assert [ledger.repeat(turn) for turn in turns] == [b"a", b"b"]


def test_a_subclass_of_a_strategy_sees_the_model_in_flowers_hook(tmp_path):
    class Watching(RaCO):
        def aggregate_train(self, server_round, replies):
            self.seen, metrics = super().aggregate_train(server_round, replies)
            return self.seen, metrics

    strategy = Watching.from_job(quick_job(federation={"sites": 1}))
    result = strategy.start(DeployedGrid(make_sites(tmp_path, {"a": table(50)})))
    np.testing.assert_array_equal(strategy.seen["weight"].numpy(), result.arrays["weight"].numpy())
