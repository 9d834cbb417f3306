"""An option that has no effect is named, with the reason."""

from dataclasses import replace

from edgeserve.api.status.unmet import unmet_wishes
from edgeserve.settings import load_settings
from edgeserve.up.unused import unused_options
from tests.api.daemons import Home
from tests.chat.facts import FACTS
from tests.support.tiny_models import build


def options_in(sentences):
    return [sentence.split()[0] for sentence in sentences]


def test_options_that_others_leave_idle():
    def unused(has_chat_model=True, **options):
        return options_in(unused_options(load_settings(**options), has_chat_model))

    assert unused(False, split="none") == unused(draft_model=__file__, attention="sliding", window=64) == []
    assert unused(False, template="t", split="birch:all") == ["--template", "--split"]
    assert unused(draft_model=__file__, speculate="off", peers="birch") == ["--draft-model", "--peers"]
    assert unused(tls=False, tls_cert="c.pem") == ["--tls-cert"]


def test_options_that_an_engine_does_not_follow():
    wishes = load_settings(kv_codec="on", draft_model=__file__).wishes
    assert not unmet_wishes(wishes, True, replace(FACTS, kv_codec=True, has_draft_model=True, parallel=8), None)
    assert options_in(unmet_wishes(wishes, False, replace(FACTS, parallel=1), None)) == ["--kv-codec", "--parallel"]
    assert all("birch runs" in sentence for sentence in unmet_wishes(wishes, True, FACTS, "birch"))
    sparse, facts = load_settings(attention=" Sparse").wishes, replace(FACTS, parallel=8)
    assert options_in(unmet_wishes(sparse, True, facts, None)) == ["--attention"]
    assert not unmet_wishes(sparse, True, replace(facts, sparse_layers=1), None)


def test_up_and_status_name_them(tmp_path):
    model = build("granitehybrid", tmp_path / "hybrid.gguf")
    with Home(tmp_path / "node") as home:
        home.env["EDGESERVE_WINDOW"] = "64"
        daemon = home.up(model, "--draft-model", model, "--attention", "sparse")
        status = home.run("status").stdout
        assert "Note      --draft-model is not followed, since this model cannot" in status
        assert "Sparse    layers 1," in status and "Lossy     --attention sparse" in status
        daemon.process.terminate()
        assert "--window is not used" in daemon.process.communicate()[1]
