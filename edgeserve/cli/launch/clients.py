"""What each coding agent must be told to use the daemon. Only arguments and the environment tell it, never a file."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from edgeserve.errors import UserError

# For one answer. A long prompt can take an hour where the experts are on a disk.
PATIENCE_MS = 6 * 3600 * 1000
# Claude Code and OpenCode ask for no more by themselves.
LONGEST_ANSWER_TOKENS = 32_000
KEY_VARIABLE = "EDGESERVE_CLIENT_KEY"

Environment = Mapping[str, str]


@dataclass(frozen=True)
class Target:
    url: str
    key: str
    model: str
    context_tokens: int

    @property
    def answer_tokens(self) -> int:
        """The room that a client keeps free, by compacting."""
        return min(self.context_tokens // 8, LONGEST_ANSWER_TOKENS)


@dataclass(frozen=True)
class Start:
    """Every user of the machine can read the arguments, so the key is never among them."""

    environment: Environment
    arguments: tuple[str, ...] = ()


def _codex(target: Target, inherited: Environment) -> Start:
    settings = {
        "model": target.model,
        "review_model": target.model,
        "model_provider": "edgeserve",
        "model_providers.edgeserve.name": "edgeserve",
        "model_providers.edgeserve.base_url": f"{target.url}/v1",
        "model_providers.edgeserve.env_key": KEY_VARIABLE,
        "model_providers.edgeserve.stream_idle_timeout_ms": PATIENCE_MS,
        "model_context_window": target.context_tokens,
        "model_auto_compact_token_limit": target.context_tokens - target.answer_tokens,
        "web_search": "disabled",
    }
    # Values are TOML, which has JSON's strings but for its surrogate pairs.
    pairs = (("-c", f"{name}={json.dumps(value, ensure_ascii=False)}") for name, value in settings.items())
    return Start({**inherited, KEY_VARIABLE: target.key}, tuple(word for pair in pairs for word in pair))


def _claude(target: Target, inherited: Environment) -> Start:
    defaults = {
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.answer_tokens),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        # A tool that it finds changes the start of the prompt, so that all of it is computed again.
        "ENABLE_TOOL_SEARCH": "false",
    }
    # These would send the conversation to another provider, or that provider's key here.
    providers = ("ANTHROPIC_", "BEDROCK", "FOUNDRY", "GATEWAY", "MANTLE", "VERTEX")
    elsewhere = ("ANTHROPIC_", "CLAUDE_CODE_OAUTH_TOKEN", *(f"CLAUDE_CODE_USE_{name}" for name in providers))
    kept = {name: value for name, value in inherited.items() if not name.startswith(elsewhere)}
    models = [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU")]
    timeouts = ["API_TIMEOUT_MS", "CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS"]
    ours = {
        # Otherwise a provider in its settings.json wins over the environment.
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_AUTH_TOKEN": target.key,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context_tokens),
        **dict.fromkeys(["ANTHROPIC_MODEL", *models], target.model),
        **dict.fromkeys(timeouts, str(PATIENCE_MS)),
    }
    # Auto mode would let the local model approve its own commands, with a second prompt of 35,000 tokens.
    return Start(defaults | kept | ours, ("--settings", json.dumps({"permissions": {"disableAutoMode": "disable"}})))


def _opencode(target: Target, inherited: Environment) -> Start:
    limit = {"context": target.context_tokens, "output": target.answer_tokens}
    timeouts = dict.fromkeys(["headerTimeout", "chunkTimeout"], PATIENCE_MS)
    provider = {
        "name": "edgeserve",
        "npm": "@ai-sdk/openai-compatible",
        "env": [KEY_VARIABLE],
        "options": {"baseURL": f"{target.url}/v1", **timeouts},
        "models": {target.model: {"limit": limit}},
    }
    ours = {
        "provider": {"edgeserve": provider},
        # An agent or a resumed session may name a hosted model, which would get the conversation.
        "enabled_providers": ["edgeserve"],
        **dict.fromkeys(["model", "small_model"], f"edgeserve/{target.model}"),
    }
    try:
        config = json.loads(inherited.get("OPENCODE_CONFIG_CONTENT") or "{}") | ours
    except (ValueError, TypeError):
        raise UserError("OPENCODE_CONFIG_CONTENT is not a plain JSON object: correct it, or unset it.") from None
    return Start({**inherited, KEY_VARIABLE: target.key, "OPENCODE_CONFIG_CONTENT": json.dumps(config)})


@dataclass(frozen=True)
class Client:
    title: str
    npm_package: str
    # With less, its own instructions and tools leave so little room that it compacts all the time.
    least_context_tokens: int
    configure: Callable[[Target, Environment], Start]

    def start(self, target: Target, inherited: Environment) -> Start:
        """Prompts are not for a proxy that the environment names."""
        direct = [inherited.get("no_proxy") or inherited.get("NO_PROXY"), urlsplit(target.url).hostname]
        hosts = "*" if "*" in direct else ",".join(filter(None, direct))
        return self.configure(target, {**inherited, "NO_PROXY": hosts, "no_proxy": hosts})


CLIENTS = {
    "codex": Client("Codex", "@openai/codex", 24 * 1024, _codex),
    "claude": Client("Claude Code", "@anthropic-ai/claude-code", 56 * 1024, _claude),
    "opencode": Client("OpenCode", "opencode-ai", 24 * 1024, _opencode),
}
