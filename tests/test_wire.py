"""Messages as frames, and dense weights over shards."""

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nodes import TO_WORKER

from fleetps.protocol import messages as m
from fleetps.protocol.placement import DenseLayout, ShardId
from fleetps.transport import codec


def frames_of(reply):
    return codec.encode(m.Response(0, 1, reply))


@pytest.mark.parametrize("size", [0, 3, 20_000, 100_001])
def test_arrays_arrive_whole_inline_in_a_frame_or_in_pieces(monkeypatch, size):
    monkeypatch.setattr(codec, "MAX_FRAME_BYTES", 100_000)
    monkeypatch.setattr(codec, "_CUT_BYTES", 30_000)
    floats, ids = np.random.default_rng(0).random((size, 2), np.float32), np.arange(2 * size)[::2]
    frames = frames_of(m.Pulled(changes={"ü": (ids, floats)}))
    assert max(map(len, frames)) <= 100_000
    unaligned = [memoryview(bytearray(b"\0" + bytes(frame)))[1:] for frame in frames]
    got_ids, got_floats = TO_WORKER.decode(unaligned).reply.changes["ü"]
    np.testing.assert_array_equal(got_floats, floats.ravel())
    np.testing.assert_array_equal(got_ids, ids)
    assert got_ids.flags.aligned


def test_a_header_stays_within_a_frame_however_many_small_arrays_it_has():
    frames = frames_of(m.Pulled(rows=[np.zeros(8000, np.float32)] * 2500))
    assert len(frames[0]) <= codec.MAX_FRAME_BYTES
    assert len(TO_WORKER.decode(frames).reply.rows) == 2500


@pytest.mark.parametrize("version", [1, 9])
def test_another_version_is_named(version):
    with pytest.raises(codec.MalformedMessageError, match=f"version {version}, .* reads version 4"):
        TO_WORKER.decode([b"FPS" + bytes([version]) + msgpack.packb({})])


@pytest.mark.parametrize("values", [np.arange(2), np.ones(2), [1.0, 2.0], bytes(8), None], ids=str)
def test_nothing_but_a_float32_array_is_taken_for_one(values):
    with pytest.raises(codec.MalformedMessageError, match=r"expected an array of .*float32"):
        TO_WORKER.decode(frames_of(m.Values(values)))


@given(st.data())
def test_a_damaged_message_decodes_or_is_refused(data):
    header, *rest = frames_of(m.Piece(np.arange(3), np.zeros(10_000, np.float32), True, b""))
    damaged = bytearray(header)
    damaged[data.draw(st.integers(0, len(header) - 1))] = data.draw(st.integers(0, 255))
    try:
        message = TO_WORKER.decode([bytes(damaged), *rest[: data.draw(st.integers(0, 1))]])
    except codec.MalformedMessageError as error:
        assert "message" in str(error)
    else:
        assert (message.reply.ids.dtype, message.reply.rows.dtype) == (np.int64, np.float32)


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=1), st.integers(1, 12))
def test_the_shards_runs_cover_exactly_the_flagged_parameters(parameters, shards):
    sizes, flags = zip(*parameters, strict=True)
    layouts = [DenseLayout(sizes, ShardId(number, shards)) for number in range(shards)]
    covered = []
    for layout in layouts:
        for run in layout.runs(bytes(flags)):
            covered += range(layout.start, layout.stop)[run]
    assert covered == np.flatnonzero(np.repeat(flags, sizes)).tolist()
    assert np.ptp([layout.stop - layout.start for layout in layouts]) <= 1
