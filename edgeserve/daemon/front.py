"""The daemon as the API sees it: its state, and models by name."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Literal

from edgeserve.chat.records import Refusal
from edgeserve.chat.service import Chat
from edgeserve.daemon import directory
from edgeserve.daemon.host import Host
from edgeserve.errors import UserError
from edgeserve.models.library import LocalModel


class Front:
    def __init__(self, host: Host, expecting: bool) -> None:
        self.host = host
        # Of the model that `up` was given. Later loads leave it at "ready".
        self.state: Literal["fetching", "loading", "ready"] = "fetching" if expecting else "ready"
        self._last_used: LocalModel | None = None
        self._contexts: dict[Path, int] = {}

    async def offered(self) -> list[LocalModel]:
        return await directory.offered(self._known())

    async def resolve(self, name: str) -> LocalModel:
        if self.state == "fetching":
            raise Refusal(
                "The model is still being downloaded or converted: try again when /health answers 200.",
                "model_not_loaded",
            )
        return await directory.resolve(name, self._known())

    def context_tokens(self, model: LocalModel) -> int | None:
        """As last planned. None for a model that has never been loaded."""
        tenant = self.host.tenants.get(model.path)
        return tenant.plan.context_tokens if tenant else self._contexts.get(model.path)

    @asynccontextmanager
    async def chat(self, model: LocalModel) -> AsyncIterator[Chat]:
        async with AsyncExitStack() as held:
            try:
                tenant = await held.enter_async_context(self.host.use(model))
            except Refusal:
                raise
            except UserError as error:
                raise Refusal(f"{model.name} could not be loaded. {error}", "model_not_loaded", "model") from None
            self._last_used, self._contexts[model.path] = model, tenant.plan.context_tokens
            assert tenant.chat
            yield tenant.chat

    async def start(self, model: LocalModel, template: str | None) -> None:
        """Loads the model that `up` was given."""
        self.host.default, self.host.template, self.state = model, template, "loading"
        async with self.host.use(model) as tenant:
            self._contexts[model.path], self.state = tenant.plan.context_tokens, "ready"

    def _known(self) -> list[LocalModel]:
        first = self.host.default or self._last_used
        return [*([first] if first else []), *(tenant.model for tenant in self.host.tenants.values())]
