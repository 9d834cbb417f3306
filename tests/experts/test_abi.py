"""Our copies of ggml's structures, against what the compiled library does with its own."""

import ctypes
from importlib.metadata import version

import numpy as np
import psutil

from edgeserve.engine.llama import Context, Model
from edgeserve.engine.records import EngineOptions
from experts.ggml import abi
from experts.ggml.abi import Address, function
from experts.ggml.workbench import Workbench


def test_the_engine_is_the_pinned_one_and_has_rpc():
    assert version("llama-cpp-python") == "0.3.38"
    assert function("llama_supports_rpc", ctypes.c_bool)()


def test_tensors_and_graphs():
    with Workbench() as bench:
        first = bench.tensor("Q8_0", np.zeros((3, 5, 64)))
        name = function("ggml_set_name", Address, Address, ctypes.c_char_p)
        name(first.address, b"first")
        assert (first.type_name, first.name, first.ne[:], first.nb[:2]) == ("Q8_0", b"first", [64, 5, 3, 1], [34, 68])
        assert first.data == function("ggml_get_data", Address, Address)(first.address)
        assert first.data - first.address == ctypes.sizeof(abi.Tensor)
        scaled = bench.op("scale", bench.tensor("F32", np.ones((2, 8))), 2.5)
        total = bench.op("add", scaled, scaled)
        graph = bench.graph(total)
        assert graph.nodes[: graph.n_nodes] == [scaled.address, total.address]
        assert (scaled.op_name, scaled.float_parameter(0), total.src[1]) == ("SCALE", 2.5, scaled.address)
        assert (graph.uses(scaled), graph.uses(total), graph.uses(first)) == (2, 0, 0)
        assert total.flags & abi.FLAG_COMPUTE


def test_backends_devices_and_buffers():
    backend_address = function("ggml_backend_cpu_init", Address)()
    backend = abi.Backend.from_address(backend_address)
    device = abi.Device.from_address(backend.device)
    assert backend.device == function("ggml_backend_get_device", Address, Address)(backend_address)
    assert device.reg == function("ggml_backend_cpu_reg", Address)()
    assert abi.Registry.from_address(device.reg).api_version == abi.API_VERSION
    assert ctypes.CFUNCTYPE(Address, Address)(device.get_buffer_type)(backend.device) == abi.cpu_buffer_type()
    buffer_address = function("ggml_backend_alloc_buffer", Address, Address, ctypes.c_size_t)(backend_address, 4096)
    buffer = abi.Buffer.from_address(buffer_address)
    assert (buffer.buft, buffer.size) == (abi.cpu_buffer_type(), 4096)
    ctypes.CFUNCTYPE(None, Address, ctypes.c_uint8)(buffer.clear)(buffer_address, 7)
    assert ctypes.string_at(buffer.context, 4096) == b"\7" * 4096
    function("ggml_backend_buffer_free", None, Address)(buffer_address)
    function("ggml_backend_free", None, Address)(backend_address)


def test_neither_unused_experts_nor_unused_context_take_memory(granite):
    before = psutil.Process().memory_info().rss
    with Model(granite, unread=True) as model, Context(model, EngineOptions(granite)) as context:
        assert context.tokens == 65536
        # The weights are 820 MB, and the cache would be 3.2 GB.
        assert psutil.Process().memory_info().rss - before < 300e6
