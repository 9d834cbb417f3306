from tests.daemon.team.streams import counting, counts_right, runs_on
from tests.support.lan import GIGABIT, Lan, pair
from tests.support.tiny_models import build


def test_a_stream_outlasts_an_unplugged_worker_which_is_used_again_when_it_is_back(tmp_path):
    model = build("qwen3moe", tmp_path / "tiny.gguf", context=4096)
    with Lan(tmp_path, GIGABIT) as lan:
        ash, birch = lan.host("ash").up(model, "--split", "birch:experts:0-1", "--speculate", "off"), lan.host("birch")
        pair(ash, birch.up())
        runs_on(ash, "tiny", ["ash", "birch"])
        counts_right(counting(ash), lambda: birch.unplug(unnoticed=True))
        after = runs_on(ash, "tiny", ["ash"])
        assert after["speed"]["decode"]["measured"] and after["engine"]["restarts"] == 0
        birch.replug()
        runs_on(ash, "tiny", ["ash", "birch"])
        assert ash.post().is_success
