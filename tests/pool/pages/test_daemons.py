"""Pages between real daemons, as a client sees it."""

import itertools
import shutil
import sys

from edgeserve.cli.bench.text import prompt
from tests.api.daemons import Home, eventually, user
from tests.support.lan import measured
from tests.support.pools import on_loopback, pair_homes
from tests.support.tiny_models import build

# A tiny model computes a prompt sooner than any peer could be asked, so it is said to be slow.
SLOW = """
from edgeserve.daemon.hosting import planning
from edgeserve.engine.records import PromptCost
planning.prompt_cost_of = lambda *_: PromptCost(1000.0)
from edgeserve.cli.main import main
main()
"""


def test_a_prompt_is_cached_on_a_node_that_never_computed_it(tmp_path):
    model = build("granitemoe", tmp_path / "model.gguf", context=4096)
    copy = shutil.copyfile(model, tmp_path / "renamed.gguf")
    with on_loopback(Home(tmp_path / "ash"), "ash") as ash, on_loopback(Home(tmp_path / "birch"), "birch") as birch:
        ash.command = birch.command = (sys.executable, "-P", "-c", SLOW)
        # So one serves pages from its disk, and the other from its engine.
        daemons = ash.up(model, "--split", "none"), birch.up(copy, "--split", "none", "--cache", "off")
        pair_homes(ash, birch)
        measured(*daemons)
        variants = itertools.count()

        def is_shared(holder, asker, key="same"):
            """Not until both have hashed the model."""
            body = {"messages": user(prompt(300, next(variants))), "max_tokens": 8, "temperature": 0}
            first, second = (
                daemon.http.post("/v1/chat/completions", json=body, headers={"x-api-key": each}).json()
                for daemon, each in ((holder, "same"), (asker, key))
            )
            usage = second["usage"]
            shared = usage["prompt_tokens_details"]["cached_tokens"] > usage["prompt_tokens"] - 32
            assert not shared or first["choices"] == second["choices"]
            return shared

        eventually(lambda: is_shared(*daemons))
        eventually(lambda: is_shared(*reversed(daemons)))
        assert not is_shared(*daemons, key="another")
        for daemon in daemons:
            daemon.stop_quietly()
