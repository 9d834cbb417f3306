import pytest

from edgeserve.errors import UserError
from edgeserve.settings import Settings, load_settings


@pytest.fixture(autouse=True)
def config(edgeserve_home, monkeypatch):
    for name in Settings.model_fields:
        monkeypatch.delenv(f"EDGESERVE_{name.upper()}", raising=False)
    edgeserve_home.mkdir()
    return edgeserve_home / "config.toml"


def test_the_command_line_wins_over_the_environment_which_wins_over_the_file(config, monkeypatch):
    config.write_bytes(b'\xef\xbb\xbfport = 1\r\nthreads = 1\r\nKV-Type = "Q8_0"\r\nparallel = 1\r\n')
    monkeypatch.setenv("EDGESERVE_PORT", "2")
    monkeypatch.setenv("EDGESERVE_THREADS", "2")
    monkeypatch.setenv("EDGESERVE_PARALLEL", "")
    settings = load_settings(port="3", threads=None)
    assert (settings.port, settings.threads, settings.kv_type, settings.parallel) == (3, 2, "q8_0", 1)


@pytest.mark.parametrize("text", ["32768", "32k", " 32 K "])
def test_context_sizes(text):
    assert load_settings(context=text).context == 32768


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        *((f"memory = {size}", "memory", 8 * 10**9) for size in ("8 GB", "8gb # all", "“8 GB”", "8 gigs", "8\xa0GB")),
        *((f"memory = {size}", "memory", 8 * 10**9) for size in ("8 Gigabytes", "8,000,000,000", "'8 000 MB'")),
        ("memory = 8GiB", "memory", 8 * 2**30),
        ("memory = 8,5 GB", "memory", 8_500_000_000),
        ("context = 32,768", "context", 32768),
        ("attention = Sliding", "attention", "sliding"),
        ("window = 2k", "window", 2048),
        ("threads = Auto", "threads", None),
        ("unload_after = 1,5h", "unload_after", 5400),
        ("host = 0.0.0.0", "host", "0.0.0.0"),
        ("tls = True", "tls", True),
        ('model = ""', "model", None),
        (r'model = "C:\Users\Jörg\a #1.gguf"  # mine', "model", r"C:\Users\Jörg\a #1.gguf"),
        (r'model = "D:\temp\new.gguf"', "model", r"D:\temp\new.gguf"),
        (r'model = "D:\\temp\\new.gguf"', "model", r"D:\temp\new.gguf"),
        (r"model = \\nas\my models\a.gguf", "model", r"\\nas\my models\a.gguf"),
        ('allow_origin = [\r\n  "http://a",\r\n]', "allow_origin", ("http://a",)),
        ("[Server]\r\nport = 1", "port", 1),
        ("[pool]\r\nport = 1", "pool_port", 1),
    ],
)
def test_a_file_as_people_type_it(config, encoding, text, name, value):
    config.write_bytes(f"{text}\r\n".encode(encoding))
    assert getattr(load_settings(), name) == value


def test_settings_survive_the_way_to_a_detached_daemon(monkeypatch):
    origins = ["https://A.example:443/, http://localhost:3000", "app://obsidian.md"]
    access = {"allow_origin": origins, "host": "[::1]", "api_key": " token-abc123\r\n", "tls": False, "tls_cert": "c"}
    settings = load_settings(model="a b.gguf", context="1k", template="t.jinja", **access)
    assert (settings.api_key.get_secret_value(), settings.uses_tls) == ("token-abc123", False)
    assert "abc123" not in repr(settings)
    assert settings.allow_origin == ("https://a.example", "http://localhost:3000", "app://obsidian.md")
    for name, value in settings.as_environment().items():
        monkeypatch.setenv(name, value)
    assert load_settings() == settings


@pytest.mark.parametrize(("memory", "unload_after"), [("auto", "never"), ("1.5 GiB", "1.5s")])
def test_options_still_win_over_the_file_in_a_detached_daemon(config, monkeypatch, memory, unload_after):
    config.write_text('memory = "8GB"\nunload-after = "1h"')
    assert (load_settings().memory, load_settings().unload_after) == (8 * 10**9, 3600)
    settings = load_settings(memory=memory, unload_after=unload_after)
    for name, value in settings.as_environment().items():
        monkeypatch.setenv(name, value)
    assert load_settings() == settings


@pytest.mark.parametrize("text", ["90m", "1h30m", "1.5 H", "5400s", " 1 hour 30 mins "])
def test_times(text):
    assert load_settings(unload_after=text).unload_after == 5400


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "8"}, "--memory.*8GB"),
        ({"memory": "0GB"}, "--memory.*auto"),
        ({"unload_after": "30"}, "--unload-after.*30m"),
        ({"unload_after": "5000ms"}, "--unload-after.*30m"),
        ({"unload_after": "0s"}, "--unload-after.*never"),
        ({"context": "lots"}, "--context.*32k"),
        ({"port": "70000"}, "--port.*65535"),
        ({"kv_codec": "8x"}, "--kv-codec.*on or off"),
        ({"kv_type": "q4"}, "--kv-type.*q8_0"),
        ({"attention": "dense"}, "--attention.*sparse"),
        ({"window": "8"}, "--window.*16"),
        ({"host": ""}, "--host.*0.0.0.0"),
        ({"host": "0.0.0.0:11500"}, "--host.*without a port"),
        ({"api_key": "short"}, "^The key is not valid for --api-key.*12"),
        ({"api_key": "a key with spaces"}, "^The key is not valid"),
        ({"tls_key": "key.pem"}, "--tls-key.*--tls-cert"),
        ({"allow_origin": ["*"]}, "--allow-origin"),
        ({"allow_origin": ["null"]}, "--allow-origin"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(UserError, match=message):
        load_settings(**options)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"contxt = 1", "'contxt'.*nearest setting is 'context'"),
        (b"\ncontext: 32k", "line 2.*key = "),
        (b'memory = "8GB', "key = "),
        (b"memory = 1,500 MB", "1500 or 1.500"),
        (b"memory = 8 GBit", "with its unit"),
        (b"context = 32,7k", "whole number"),
        (b"[model]\nname = 'granite-1b'", "'model.name'.*above any"),
        (b"[granite-1b]\ncontext = 1024", "'context', and it goes above any"),
        (b"port = 1\n[server]\nPort = 2", "twice"),
        (b"threads = 0", "threads in config.toml"),
        (b"threads = true", "threads in config.toml"),
        ("name = 'Bü'".encode("cp1252"), "UTF-8"),
    ],
)
def test_a_bad_file_is_explained(config, content, message):
    config.write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_settings()


@pytest.mark.parametrize("key", ["#S3cret-long-key", "123456789012#abc", "0x1234567890abcdef12"])
def test_an_unquoted_key_is_never_taken_for_another(edgeserve_home, key):
    edgeserve_home.mkdir(exist_ok=True)
    (edgeserve_home / "config.toml").write_text(f"api_key = {key}")
    with pytest.raises(UserError, match="double quotes"):
        load_settings()
    (edgeserve_home / "config.toml").write_text(f'api_key = "{key}"')
    assert load_settings().api_key.get_secret_value() == key
