import json

import pytest
from google_crc32c import value as crc32c

from stepscope.errors import FormatError, NewerFormatError
from stepscope.formats import manifest
from stepscope.records import Gap

ORIGINAL = manifest.Manifest(
    attempt=1,
    first_step=40,
    started=1.5,
    heartbeat=2.5,
    config={"name": "é", "data": {"path": "a", "checksum": "0123abcd"}},
    gaps=[Gap(3, 2.0, "gradients", "no reason")],
)


def test_no_flipped_bit_changes_a_manifest_unnoticed_or_passes_for_a_later_version():
    data = manifest.encode(ORIGINAL) + b"  "
    for bit in range(8 * len(data)):
        damaged = bytearray(data)
        damaged[bit // 8] ^= 1 << bit % 8
        try:
            assert manifest.decode(bytes(damaged), "run") == ORIGINAL
        except NewerFormatError:
            pytest.fail(f"bit {bit} locked the run")
        except FormatError:
            pass


def test_the_checksum_is_as_the_format_describes_it():
    data = manifest.encode(ORIGINAL)
    assert int(json.loads(data)["checksum"], 16) == crc32c(data[: data.rindex(b",")])


def test_an_edited_manifest_says_how_to_have_it_read():
    fields = json.loads(manifest.encode(ORIGINAL)) | {"first_step": 7}
    with pytest.raises(FormatError, match='remove the key "checksum"'):
        manifest.decode(json.dumps(fields).encode(), "run")
    del fields["checksum"]
    assert manifest.decode(json.dumps(fields).encode(), "run").first_step == 7
