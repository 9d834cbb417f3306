"""uvicorn, as the API and the pool use it."""

from starlette.types import ASGIApp
from uvicorn import Config


def quiet_config(app: ASGIApp, idle_seconds: int) -> Config:
    config = Config(
        app,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_keep_alive=idle_seconds,
        log_config=None,
        log_level="error",
        access_log=False,
    )
    config.load()
    return config
