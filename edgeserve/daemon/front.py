"""The daemon as the API sees it: its state, and models by name."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Literal, cast

from edgeserve.chat.records import Refusal
from edgeserve.chat.service import Chat
from edgeserve.daemon import directory
from edgeserve.daemon.gpu_steward import GpuSteward
from edgeserve.daemon.hosting.host import Host
from edgeserve.daemon.hosting.tenant import ChatTenant, Tenant
from edgeserve.daemon.pooling import Pooling
from edgeserve.daemon.requests import Requests
from edgeserve.engine.embedding.embedder import Embedder
from edgeserve.errors import UserError
from edgeserve.models.library import LocalModel
from edgeserve.placement.planner import DoesNotFit


class Front:
    def __init__(self, host: Host, expecting: bool) -> None:
        self.host = host
        self.pooling = Pooling(host.journal)
        self.gpus = GpuSteward(host)
        self.requests = Requests()
        # Of the model that `up` was given. Later loads leave it at "ready".
        self.state: Literal["fetching", "loading", "ready"] = "fetching" if expecting else "ready"
        self._last_used: LocalModel | None = None
        self._switched_to: LocalModel | None = None
        # `up`'s, or else the first that a hosted name has meant. It then stays, even if another is installed.
        self.default_embedding: LocalModel | None = None
        self._contexts: dict[Path, int] = {}

    @property
    def default(self) -> LocalModel | None:
        """The chat model that the owner has chosen."""
        return self._switched_to or self.host.default

    async def switch_to(self, name: str) -> LocalModel:
        """Loads it, and makes it the default. --template and --split stay with the model that `up` was given."""
        async with self.use(model := await self.resolve(name)):
            self._switched_to = model
        self.host.journal.note(f"The default model is now {model.name}.")
        return model

    async def offered(self) -> list[LocalModel]:
        return await directory.offered(self.known(), self._on_peers())

    async def find(self, name: str) -> LocalModel:
        """A model of either kind."""
        if directory.HOSTED_EMBEDDING.fullmatch(name.strip()):
            return await self.resolve_embedding(name)
        self._check_fetched()
        on_peers = self._on_peers()
        if on_peers and (last := self._last_used) and not last.is_here:
            # The peer's file may have changed, and with it the path that stands for it here.
            self._last_used = next((model for model in on_peers if model.name == last.name), last)
        return await directory.resolve(name, self.known(), on_peers, self.default or self._last_used)

    async def resolve(self, name: str) -> LocalModel:
        """A chat model."""
        if directory.HOSTED_EMBEDDING.fullmatch(name.strip()) or (model := await self.find(name)).embeds:
            raise directory.wrong_kind(name, embeds=True)
        return model

    async def resolve_embedding(self, name: str) -> LocalModel:
        self._check_fetched()
        if name.strip() and not directory.HOSTED_EMBEDDING.fullmatch(name.strip()):
            return await directory.resolve_embedding(name, self.known(), self._on_peers())
        if not self.default_embedding:
            self.default_embedding = await directory.resolve_embedding(name, self.known(), self._on_peers())
        return self.default_embedding

    def forget(self, model: LocalModel) -> None:
        """Its files are about to be deleted."""
        remembered = self._last_used, self._switched_to, self.default_embedding
        self._last_used, self._switched_to, self.default_embedding = (
            None if kept and kept.path == model.path else kept for kept in remembered
        )

    def context_tokens(self, model: LocalModel) -> int | None:
        """As last planned. None for a model that has never been loaded."""
        tenant = self.host.tenants.get(model.path)
        return tenant.plan.context_tokens if tenant else self._contexts.get(model.path)

    @asynccontextmanager
    async def chat(self, model: LocalModel) -> AsyncIterator[Chat]:
        async with self.use(model) as tenant:
            self._last_used = model
            yield cast(ChatTenant, tenant).chat

    @asynccontextmanager
    async def embedder(self, model: LocalModel) -> AsyncIterator[Embedder]:
        async with self.use(model) as tenant:
            yield cast(Embedder, tenant.engine)

    async def start(self, model: LocalModel, template: str | None) -> None:
        """Loads the model that `up` was given."""
        if model.embeds:
            self.default_embedding = model
        else:
            self.host.default, self.host.template = model, template
        self.state = "loading"
        try:
            await self._load(model)
        except DoesNotFit:
            # The pool starts late, and may have the room that this node lacks.
            await self.pooling.started()
            if not (self.host.placer.team and await self.host.placer.team.gather()):
                raise
            await self._load(model)

    async def _load(self, model: LocalModel) -> None:
        async with self.host.use(model) as tenant:
            self._contexts[model.path], self.state = tenant.plan.context_tokens, "ready"

    @asynccontextmanager
    async def use(self, model: LocalModel) -> AsyncIterator[Tenant]:
        async with AsyncExitStack() as held:
            try:
                tenant = await held.enter_async_context(self.host.use(model))
            except Refusal:
                raise
            except UserError as error:
                raise Refusal(f"{model.name} could not be loaded. {error}", "model_not_loaded", "model") from None
            self._contexts[model.path], tenant.was_asked = tenant.plan.context_tokens, True
            yield tenant

    def _check_fetched(self) -> None:
        if self.state == "fetching":
            raise Refusal(
                "The model is still being downloaded or converted: try again when /health answers 200.",
                "model_not_loaded",
            )

    def _on_peers(self) -> list[LocalModel]:
        return team.only_on_peers() if (team := self.host.placer.team) else []

    def known(self) -> list[LocalModel]:
        loaded = (tenant.model for tenant in self.host.tenants.values())
        named = self._switched_to, self.host.default or self._last_used, self.default_embedding
        return [*filter(None, named), *loaded]
