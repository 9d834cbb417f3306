"""`edgeserve`, whose models follow a script. All else is real, so `up` needs a model: a tiny one will do.

    home.command = (sys.executable, "-m", "tests.support.scripted_daemon")
    home.env |= {"SCRIPTED_SCRIPT": "some.module:function", "SCRIPTED_TEMPLATE": "Qwen3-Coder", "SCRIPTED_LOG": path}
    home.up(tiny_models.build("qwen3moe", folder / "scripted.gguf", context=2**17))

The script is a function from the prompt's text to the reply. The log gets each prompt as a line of JSON.
"""

import json
import os
import pkgutil
from dataclasses import replace
from pathlib import Path

from edgeserve.cli.main import main
from edgeserve.daemon.hosting import tenant
from edgeserve.engine.supervision.supervisor import Engine
from tests.support.scripted_engine import HERMES, ScriptedEngine


def _reply(prompt):
    if log := os.environ.get("SCRIPTED_LOG"):
        with Path(log).open("a") as lines:
            print(json.dumps(prompt), file=lines)
    return pkgutil.resolve_name(os.environ["SCRIPTED_SCRIPT"])(prompt)


class _Engine(Engine):
    def __init__(self, *parts):
        super().__init__(*parts)
        speaker = ScriptedEngine(os.environ.get("SCRIPTED_TEMPLATE", HERMES), self.facts.context_tokens)
        speaker.script = _reply
        self.facts = replace(speaker.facts, files=self.facts.files)
        self.tokenise, self.generate = speaker.tokenise, speaker.generate


if __name__ == "__main__":
    tenant.Engine = _Engine
    main()
