import io
import struct

from hypothesis import given
from hypothesis import strategies as st
from tensorboard.summary.writer.record_writer import RecordWriter, masked_crc32c

from stepscope.formats import framing

PAYLOADS = st.lists(st.binary(max_size=40), min_size=1, max_size=6)


def read(data):
    found = framing.scan(data)
    return [data[start:end] for start, end in found.payloads], found


@given(PAYLOADS)
def test_frames_are_tensorboards_own(payloads):
    theirs = io.BytesIO()
    for payload in payloads:
        RecordWriter(theirs).write(payload)
    assert b"".join(map(framing.frame, payloads)) == theirs.getvalue()
    assert read(theirs.getvalue())[0] == payloads


@given(PAYLOADS)
def test_a_cut_at_any_byte_keeps_the_whole_records_and_is_no_damage(payloads):
    data = b"".join(map(framing.frame, payloads))
    for cut in range(len(data)):
        got, found = read(data[:cut])
        sizes = [len(framing.frame(payload)) for payload in payloads]
        whole = sum(sum(sizes[: count + 1]) <= cut for count in range(len(sizes)))
        assert (got, found.damage, found.consumed) == (payloads[:whole], [], sum(sizes[:whole]))


def test_any_flipped_bit_costs_exactly_its_own_record():
    payloads = [b"first", b"\0" * 20, b"third", b"last"]
    frames = [framing.frame(payload) for payload in payloads]
    owners = [index for index, frame in enumerate(frames) for _ in frame]
    for bit in range(8 * len(owners)):
        data = bytearray(b"".join(frames))
        data[bit // 8] ^= 1 << bit % 8
        got, found = read(bytes(data))
        assert got == [each for index, each in enumerate(payloads) if index != owners[bit // 8]]
        assert found.damage


def test_a_record_cut_short_and_written_on_costs_only_itself():
    data = framing.frame(b"x" * 30)[:20] + framing.frame(b"one") + framing.frame(b"two")
    assert read(data)[0] == [b"one", b"two"]


def test_a_length_past_the_limit_is_damage_even_with_a_good_checksum():
    length = struct.pack("<Q", framing.MAX_PAYLOAD + 1)
    got, found = read(length + struct.pack("<I", masked_crc32c(length)) + framing.frame(b"next"))
    assert (got, found.damage) == ([b"next"], [(0, 12)])
