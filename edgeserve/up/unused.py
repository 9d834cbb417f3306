"""Names the options that another leaves without effect. They may stand in config.toml, so they are not refused."""

from edgeserve.settings import Settings


def unused_options(settings: Settings, has_chat_model: bool) -> list[str]:
    given = {name for name, field in Settings.model_fields.items() if getattr(settings, name) != field.default}
    if str(settings.split) == "none":
        given.remove("split")
    causes = [
        (not has_chat_model, ["template", "draft_model", "split"], "it is only for a chat model that `up` is given"),
        (settings.speculate == "off", ["draft_model"], "--speculate is off"),
        (settings.attention != "sliding", ["window"], "it is only for --attention sliding"),
        (settings.interfaces == ("none",), ["peers"], "--interfaces none turns the pool off"),
        (not settings.uses_tls, ["tls_cert"], "TLS is turned off"),
    ]
    unused = {name: cause for holds, names, cause in causes if holds for name in names if name in given}
    return [f"--{name.replace('_', '-')} is not used, since {cause}." for name, cause in unused.items()]
