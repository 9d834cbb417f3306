from edgeserve.api.status.report import _lossy_options
from edgeserve.placement.records import Wishes


def test_every_lossy_option_that_is_on_is_listed():
    assert _lossy_options(Wishes()) == {}
    assert _lossy_options(Wishes(sparse=True)) == {"attention": "sparse"}
    listed = _lossy_options(Wishes(kv_type="q8_0", kv_codec=True, window=64))
    assert listed == {"attention": "sliding", "window": 64, "kv_type": "q8_0", "kv_codec": "on"}
