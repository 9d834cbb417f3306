import os
import socket
import sys

import pytest
from starlette.requests import Request

from edgeserve.api.gate import owner


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who has connected")
def test_only_the_daemons_own_user_is_the_same_owner_on_another_node(tmp_path, monkeypatch):
    def owner_on(node, daemons_user):
        monkeypatch.setenv("EDGESERVE_HOME", str(tmp_path / node))
        with monkeypatch.context() as patch:
            patch.setattr(os, "geteuid", lambda: daemons_user)
            owner._this_machine.cache_clear()
            return owner.owner_of(Request({"type": "http", "headers": [], **ends}))

    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        ends, me = {"client": client.getsockname(), "server": server.getsockname()}, os.geteuid()
        assert owner_on("ash", me) == owner_on("birch", me)
        assert owner_on("ash", me + 1) == owner_on("ash", me + 1)
        assert len({owner_on("ash", me), owner_on("ash", me + 1), owner_on("birch", me + 1)}) == 3
