"""`up` and `down`."""

from functools import partial
from typing import Annotated

import typer

from edgeserve.cli.options import text_option


# All are taken as text: Settings checks them, so that they read the same here, in the environment and in config.toml.
def up(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]",
            help="A catalog name, org/repo[:quant], a GGUF file or a folder. Default: the last one used.",
        ),
    ] = None,
    port: Annotated[str | None, text_option("N", "Default: 11500. 0 takes any free port.")] = None,
    host: Annotated[
        str | None, text_option("ADDRESS", "Default: 127.0.0.1. On others, such as 0.0.0.0, requests need an API key.")
    ] = None,
    api_key: Annotated[
        str | None, text_option("KEY", "Require this key, on loopback too. Safer as EDGESERVE_API_KEY than here.")
    ] = None,
    tls: Annotated[
        bool | None, typer.Option("--tls/--no-tls", help="Serve HTTPS, with a certificate that edgeserve makes.")
    ] = None,
    tls_cert: Annotated[str | None, text_option("FILE", "Serve HTTPS with this PEM certificate instead.")] = None,
    tls_key: Annotated[str | None, text_option("FILE", "Its private key, if that is in another file.")] = None,
    context: Annotated[
        str | None, text_option("TOKENS", "Context size, such as 8192 or 32k. Default: what fits, up to 64k.")
    ] = None,
    memory: Annotated[
        str | None, text_option("SIZE|auto", "A bound on the memory of all its processes, such as 8GB. Default: auto.")
    ] = None,
    gpu_memory: Annotated[
        str | None, text_option("SIZE|auto", "A bound on what it takes of each GPU's memory. Default: auto.")
    ] = None,
    gpus: Annotated[
        str | None, text_option("LIST|none", "The GPUs to use, such as CUDA0,CUDA1. Default: those that are faster.")
    ] = None,
    unload_after: Annotated[
        str | None, text_option("TIME|never", "Unload a model that is unused for this long. Default: 30m.")
    ] = None,
    cache: Annotated[
        str | None, text_option("SIZE|off", "Disk space for computed prompts, which are encrypted. Default: 20GB.")
    ] = None,
    threads: Annotated[
        str | None, text_option("N", "Threads that compute. Default: as measured to be fastest.")
    ] = None,
    kv_type: Annotated[str | None, text_option("f16|q8_0", "Type of the KV cache. Default: f16.")] = None,
    kv_codec: Annotated[
        str | None, text_option("on|off", "Make cached prompts about 8 times smaller. It is lossy. Default: off.")
    ] = None,
    parallel: Annotated[str | None, text_option("N", "Requests that decode together. Default: 8.")] = None,
    speculate: Annotated[
        str | None, text_option("auto|off", "Draft tokens where that is faster. It changes no answer. Default: auto.")
    ] = None,
    draft_model: Annotated[
        str | None, text_option("FILE", "A small GGUF model with MODEL's vocabulary, to draft tokens with.")
    ] = None,
    attention: Annotated[
        str | None,
        text_option(
            "exact|sparse|sliding",
            "The last two are lossy, and faster in long texts. Default: exact.",
        ),
    ] = None,
    window: Annotated[
        str | None, text_option("TOKENS", "How much of an answer sliding attention keeps. Default: 4k.")
    ] = None,
    template: Annotated[
        str | None, text_option("FILE", "A Jinja chat template to use in place of the model's.")
    ] = None,
    embedding_model: Annotated[
        str | None, text_option("MODEL", "The default for /v1/embeddings. Default: the one that is installed.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, text_option("ORIGIN", "Let this web origin call the API. Repeatable.")
    ] = None,
    interfaces: Annotated[
        str | None, text_option("LIST|none", "Where the pool looks and listens, such as eth0,wlan0. Default: auto.")
    ] = None,
    pool_port: Annotated[str | None, text_option("N", "The port for peers. Default: 11501, or any free one.")] = None,
    peers: Annotated[
        list[str] | None, text_option("HOST[:PORT]", "Addresses of peers that are not found by themselves. Repeatable.")
    ] = None,
    name: Annotated[str | None, text_option("NAME", "What peers call this node. Default: the host's name.")] = None,
    split: Annotated[
        list[str] | None,
        text_option("PARTS", "What peers compute: NODE:12-23, NODE:experts:0-11, NODE:all or none. Default: auto."),
    ] = None,
    detach: Annotated[
        bool | None, typer.Option("--detach/--no-detach", help="Return once ready, and serve in the background.")
    ] = None,
) -> None:
    """Serve a model over an OpenAI-compatible API.

    Each option is also EDGESERVE_<OPTION> in the environment, and a key in config.toml under EDGESERVE_HOME.
    """
    from edgeserve.cli.ready_text import describe_ready
    from edgeserve.daemon.access.claim import claim
    from edgeserve.settings import load_settings
    from edgeserve.up.default_model import default_model
    from edgeserve.up.detach import run_detached
    from edgeserve.up.life import serve

    settings = load_settings(
        model=model,
        port=port,
        host=host,
        api_key=api_key,
        tls=tls,
        tls_cert=tls_cert,
        tls_key=tls_key,
        context=context,
        memory=memory,
        gpu_memory=gpu_memory,
        gpus=gpus,
        unload_after=unload_after,
        cache=cache,
        threads=threads,
        kv_type=kv_type,
        kv_codec=kv_codec,
        parallel=parallel,
        speculate=speculate,
        draft_model=draft_model,
        attention=attention,
        window=window,
        template=template,
        embedding_model=embedding_model,
        allow_origin=allow_origin or None,
        interfaces=interfaces,
        pool_port=pool_port,
        peers=peers or None,
        name=name,
        split=split or None,
        detach=detach,
    )
    with claim(settings) as (doors, running):
        settings.model = settings.model or default_model()
        if not settings.detach:
            serve(settings, doors, partial(describe_ready, running))
            return
    run_detached(settings)


def down() -> None:
    """Stop the server."""
    from edgeserve.daemon.access.claim import find_daemon
    from edgeserve.daemon.hosting.processes import end_process

    if running := find_daemon():
        end_process(running.pid)
    print("Stopped." if running else "edgeserve is not running.")
