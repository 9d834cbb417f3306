"""The options of `edgeserve up`. The command line wins over EDGESERVE_<OPTION>, which wins over config.toml."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, SecretStr, ValidationError, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, InitSettingsSource, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict

from edgeserve.config_file import read_config
from edgeserve.engine.records import LONGEST_DRAFT, KvType, Speculation
from edgeserve.engine.sliding import SHORTEST_WINDOW, USUAL_WINDOW
from edgeserve.errors import UserError
from edgeserve.home import home
from edgeserve.net.address import MAX_NAME_CHARACTERS, Address, read_address
from edgeserve.placement.nodes import MOST_GPUS
from edgeserve.placement.records import Wishes
from edgeserve.placement.split import Split, parse_split
from edgeserve.sizes import byte_count, gpu_bound, memory_bound
from edgeserve.spellings import duration_seconds, listed, origin, token_count

MIN_KEY_CHARACTERS = 12
GPU_NAME = r"[a-z]{1,20}[0-9]{1,2}|rpc:127\.0\.0\.1:[0-9]{1,5}"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="EDGESERVE_", env_ignore_empty=True, str_strip_whitespace=True)

    model: str | None = None
    port: int = Field(11500, ge=0, le=65535)
    host: str = "127.0.0.1"
    api_key: SecretStr | None = None
    # Unset, it is on if a certificate is given.
    tls: bool | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    context: int | None = Field(None, ge=16, le=2**24)
    # In bytes, and in seconds.
    memory: int | None = None
    gpu_memory: int | None = None
    unload_after: float = 30 * 60.0
    cache: int = 20 * 10**9
    threads: int | None = Field(None, ge=1, le=512)
    # Unset, the planner chooses among those that llama.cpp would use.
    gpus: Annotated[tuple[str, ...] | None, NoDecode] = None
    kv_type: KvType = "f16"
    kv_codec: bool = False
    parallel: int = Field(8, ge=1, le=64)
    speculate: Literal["auto", "off"] = "auto"
    draft_model: Path | None = None
    attention: Literal["exact", "sparse", "sliding"] = "exact"
    window: int = Field(USUAL_WINDOW, ge=SHORTEST_WINDOW, le=2**24)
    template: Path | None = None
    embedding_model: str | None = None
    allow_origin: Annotated[tuple[str, ...], NoDecode] = ()
    # Empty leaves the choice to discovery, and ("none",) turns the pool off.
    interfaces: Annotated[tuple[str, ...], NoDecode] = ()
    # Unset, it is the usual one if that is free.
    pool_port: int | None = Field(None, ge=0, le=65535)
    peers: Annotated[tuple[Address, ...], NoDecode] = Field((), max_length=256)
    name: str | None = None
    # Unset, the planner chooses.
    split: Annotated[Split | None, NoDecode] = None
    detach: bool = False

    @property
    def wishes(self) -> Wishes:
        drafts = Speculation(LONGEST_DRAFT, self.draft_model, head=True) if self.speculate == "auto" else Speculation()
        return Wishes(
            self.context,
            self.kv_type,
            self.parallel,
            self.threads,
            self.cache,
            self.split,
            kv_codec=self.kv_codec,
            speculation=drafts,
            gpus=self.gpus,
            window=self.window if self.attention == "sliding" else None,
            sparse=self.attention == "sparse",
        )

    @property
    def uses_tls(self) -> bool:
        return bool(self.tls_cert) if self.tls is None else self.tls

    @field_validator("host")
    @classmethod
    def _address_or_name(cls, host: str) -> str:
        host = host.lower().strip("[]")
        if not re.fullmatch(r"[a-z0-9._-]{1,253}|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*", host):
            raise ValueError("give an address of this machine without a port, or 0.0.0.0 for all of them")
        return host

    @field_validator("api_key", mode="plain")
    @classmethod
    def _hard_to_guess(cls, key: object) -> SecretStr | None:
        if key is not None and not re.fullmatch(f"[!-~]{{{MIN_KEY_CHARACTERS},1000}}", str(key).strip()):
            raise ValueError(f"give {MIN_KEY_CHARACTERS} to 1000 ASCII letters, digits or signs, without spaces")
        return None if key is None else SecretStr(str(key).strip())

    @field_validator("tls_key")
    @classmethod
    def _with_certificate(cls, key: Path | None, earlier: ValidationInfo) -> Path | None:
        if key and not earlier.data.get("tls_cert"):
            raise ValueError("give its certificate too, with --tls-cert")
        return key

    @field_validator("context", "window", mode="before")
    @classmethod
    def _with_suffix(cls, context: object) -> object:
        return token_count(context) if isinstance(context, str) else context

    @field_validator("context", "threads", mode="before")
    @classmethod
    def _or_auto(cls, given: object) -> object:
        return None if str(given).strip().lower() == "auto" else given

    @field_validator("memory", mode="plain")
    @classmethod
    def _as_size(cls, memory: object) -> int | None:
        return None if memory is None else memory_bound(str(memory))

    @field_validator("gpu_memory", mode="plain")
    @classmethod
    def _as_gpu_size(cls, memory: object) -> int | None:
        return None if memory is None else gpu_bound(str(memory))

    @field_validator("gpus", mode="plain")
    @classmethod
    def _gpu_names(cls, given: object) -> tuple[str, ...] | None:
        names = tuple(dict.fromkeys(name.lower() for item in listed(given) for name in item.split()))
        if given is None or names == ("auto",):
            return None
        if names in (("none",), ("off",), ("false",)):
            return ()
        # ggml's RPC has no authentication, so it stays on this machine.
        if not 0 < len(names) <= MOST_GPUS or not all(re.fullmatch(GPU_NAME, name) for name in names):
            raise ValueError("give names from `edgeserve doctor`, such as CUDA0,CUDA1, or else auto or none alone")
        return names

    @field_validator("cache", mode="plain")
    @classmethod
    def _as_quota(cls, cache: object) -> int:
        if isinstance(cache, int):
            return cache
        try:
            return 0 if str(cache).strip().lower() in ("off", "false", "0") else byte_count(str(cache))
        except ValueError as error:
            raise ValueError(f"{error}, or off") from None

    @field_validator("unload_after", mode="plain")
    @classmethod
    def _as_time(cls, time: object) -> float:
        return time if isinstance(time, float) else duration_seconds(str(time))

    @field_validator("kv_type", mode="before")
    @classmethod
    def _any_case(cls, kv_type: object) -> str:
        return str(kv_type).strip().lower()

    @field_validator("kv_codec", mode="plain")
    @classmethod
    def _on_or_off(cls, given: object) -> bool:
        if (word := str(given).strip().lower()) not in ("on", "true", "yes", "1", "off", "false", "no", "0"):
            raise ValueError("give on or off")
        return word in ("on", "true", "yes", "1")

    @field_validator("speculate", mode="before")
    @classmethod
    def _auto_or_off(cls, speculate: object) -> str:
        word = str(speculate).strip().lower()
        return {"on": "auto", "true": "auto", "false": "off"}.get(word, word)

    @field_validator("attention", mode="before")
    @classmethod
    def _in_any_case(cls, attention: object) -> str:
        return str(attention).strip().lower()

    @field_validator("draft_model")
    @classmethod
    def _a_file(cls, path: Path | None) -> Path | None:
        if path and not path.expanduser().is_file():
            raise ValueError("give a GGUF file, such as the one that `edgeserve pull` names")
        return path and path.expanduser().absolute()

    @field_validator("allow_origin", mode="before")
    @classmethod
    def _origins(cls, given: object) -> list[str]:
        return [origin(text) for item in listed(given) for text in item.split()]

    @field_validator("interfaces", mode="before")
    @classmethod
    def _interface_names(cls, given: object) -> list[str]:
        names = list(dict.fromkeys(listed(given)))
        words = {name.lower() for name in names} & {"auto", "none", "off"}
        if (words and len(names) > 1) or not all(name.isprintable() for name in names):
            raise ValueError("give names such as eth0,wlan0, or else auto or none alone")
        return names if not words else [] if words == {"auto"} else ["none"]

    @field_validator("peers", mode="before")
    @classmethod
    def _addresses(cls, given: object) -> list[Address]:
        return [read_address(address) for item in listed(given) for address in item.split()]

    @field_validator("split", mode="plain")
    @classmethod
    def _as_split(cls, split: object) -> Split | None:
        return None if split is None else parse_split(listed(split))

    @field_validator("name")
    @classmethod
    def _short_line(cls, name: str | None) -> str | None:
        if name is not None and not (name.isprintable() and 0 < len(name) <= MAX_NAME_CHARACTERS):
            raise ValueError(f"give one line of 1 to {MAX_NAME_CHARACTERS} characters")
        return name

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        config = read_config(home() / "config.toml", settings_cls.model_fields)
        return init_settings, env_settings, InitSettingsSource(settings_cls, config)

    def as_environment(self) -> dict[str, str]:
        values = {name: value for name, value in self if value is not None}
        values["allow_origin"] = ",".join(self.allow_origin)
        values["peers"] = ",".join(map(str, self.peers))
        if self.api_key:
            values["api_key"] = self.api_key.get_secret_value()
        # Spelt out even when unset, or config.toml would win over `--memory auto`.
        values["memory"] = "auto" if self.memory is None else f"{self.memory}B"
        values["gpu_memory"] = "auto" if self.gpu_memory is None else f"{self.gpu_memory}B"
        values["gpus"] = "auto" if self.gpus is None else ",".join(self.gpus) or "none"
        values["interfaces"] = ",".join(self.interfaces) or "auto"
        values["context"], values["threads"] = self.context or "auto", self.threads or "auto"
        values["split"] = self.split or "auto"
        values["cache"] = f"{self.cache}B"
        values["unload_after"] = "never" if self.unload_after == math.inf else f"{self.unload_after:f}s"
        return {f"EDGESERVE_{name.upper()}": str(value) for name, value in values.items()}

    def read_template(self) -> str | None:
        if self.template is None:
            return None
        try:
            source = self.template.expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(f"Cannot read --template ({error}): name a Jinja file saved as UTF-8.") from None
        if not source.strip():
            raise UserError(f"{self.template} is empty: give --template a file that holds a Jinja chat template.")
        return source


def load_settings(**options: Any) -> Settings:
    """`options` come from the command line, where None means not given."""
    try:
        return Settings(**{name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        given = options.get(name) is not None
        place = f"--{name.replace('_', '-')}" if given else f"EDGESERVE_{name.upper()} or {name} in config.toml"
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        value = "The key" if name == "api_key" else repr(problem["input"])
        raise UserError(f"{value} is not valid for {place}: {reason}.") from None
