"""install.sh with real pip and no network: the engine, and all of edgeserve but its installer, are stand-ins."""

import os
import shutil
import subprocess
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

import platformdirs
import pytest

from edgeserve.errors import UserError
from edgeserve.install import engine, installer, places, shell_path, wheels
from installers.bootstrap import ROOT
from tests.install import stand_in_backend

SCRIPT = ROOT / "installers/install.sh"
PROFILE = b"alias l=ls\r\n# \xff\n"


@pytest.fixture
def user(tmp_path, monkeypatch):
    """A user's folder, and nothing in the environment that leads out of it."""
    folder = tmp_path / "a 'user' 100%"
    folder.mkdir()
    for name in list(os.environ):
        if name.startswith(
            ("XDG_", "PIP_", "EDGESERVE_HOME", "EDGESERVE_BUILD_FOR", "ZDOTDIR", "CMAKE_ARGS", "SUDO_", "PYTHONPATH")
        ):
            monkeypatch.delenv(name)
    variables = {"HOME": folder, "SHELL": "/bin/zsh", "PYTHON": sys.executable, "PIP_CONFIG_FILE": os.devnull}
    for name, value in (variables | {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": tmp_path, "RUSTUP_HOME": tmp_path}).items():
        monkeypatch.setenv(name, str(value))
    return folder


def publish_engine(folder):
    version = wheels.ENGINE.split("==")[1]
    source = folder / "source" / f"llama_cpp_python-{version}"
    source.mkdir(parents=True)
    shutil.copy(stand_in_backend.__file__, source / "backend.py")
    (source / "version").write_text(version)
    (source / "pyproject.toml").write_text("[build-system]\nrequires=[]\nbuild-backend='backend'\nbackend-path=['.']")
    shutil.make_archive(folder / source.name, "gztar", source.parent, source.name)


def package(folder, says, needs=wheels.ENGINE):
    ours = [ROOT / f"edgeserve/{name}.py" for name in ("__init__", "collector", "errors")]
    ours += ROOT.glob("edgeserve/install/*.py")
    files = {str(path.relative_to(ROOT)): path.read_text() for path in ours}
    files["edgeserve/hello.py"] = f"def main(): print({says!r})"
    files["INFO/entry_points.txt"] = "[console_scripts]\nedgeserve = edgeserve.hello:main"
    (folder / says).mkdir()
    return stand_in_backend.write_wheel(folder / says, "edgeserve", "1", files, f"Requires-Dist: {needs}\n")


def run(*arguments, script=SCRIPT):
    return subprocess.run(["sh", script, *arguments], capture_output=True, text=True)


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def test_install_upgrade_and_uninstall(user, tmp_path, monkeypatch):
    def command_says():
        return subprocess.check_output(["sh", "-c", 'eval "$(tail -n 1 ~/.zshrc)"; edgeserve'])

    publish_engine(tmp_path)
    (user / ".zshrc").write_bytes(PROFILE)
    # With the pip that is here: unpacking and compiling another takes longer than all the rest.
    venv.create(places.program_folder(), symlinks=True)
    (next(places.program_folder().glob("lib/*/site-packages")) / "pip").symlink_to(
        find_spec("pip").submodule_search_locations[0]
    )
    first = run(package(tmp_path, "old"), "--gpu", "Vulkan")
    assert first.returncode == 0, first.stderr
    assert "Could NOT find Vulkan" in first.stderr and "so the CPU is used" in first.stderr and "50%" in first.stdout
    assert command_says() == b"old\n"

    # The choice is remembered, and so is its failure.
    second = run(package(tmp_path, "new"))
    assert "Compiling" not in second.stdout and "The build for Vulkan failed" in second.stderr
    broken = run(package(tmp_path, "broken", needs="absent"))
    assert broken.returncode == 1 and "Traceback" not in broken.stderr
    assert command_says() == b"new\n" and (user / ".zshrc").read_bytes() == PROFILE + shell_path.LINE

    home, alone = places.default_home(), shutil.copy(SCRIPT, tmp_path)
    touch(home, "models/kept.gguf", "pool/key", "config.toml")
    assert "models are kept" in run("--uninstall", script=alone).stdout
    assert files_in(user) == sorted([".zshrc", str(home.relative_to(user) / "models/kept.gguf")])
    assert run("--uninstall", "--purge").returncode == 0
    assert [path.read_bytes() for path in user.iterdir()] == [PROFILE]


def test_a_gpu_build_that_does_not_load_is_not_used(user, tmp_path, capsys):
    publish_engine(tmp_path)
    touch(wheels.recipe_for((), []).folder, "cpu.whl")
    assert engine.engine_wheel(engine.Environment.current(), "rocm").name == "cpu.whl"
    assert "No such library" in capsys.readouterr().err


def test_what_is_not_ours_is_left_alone(user, monkeypatch):
    home = places.default_home()
    assert home == platformdirs.user_data_path("edgeserve", appauthor=False)
    theirs = [".cache/edgeserve/tests/x", ".local/bin/edgeserve", "chosen/cache/notes", "disk/model.gguf"]
    touch(user, *theirs)
    own = "mine/tuned.gguf", "chat.jinja", "train.log"
    touch(home, "engine.log", *own)
    (home / "models").symlink_to(user / "disk")
    monkeypatch.setenv("EDGESERVE_HOME", str(user / "chosen"))
    with pytest.raises(UserError, match="not from this installer"):
        installer.install(ROOT, None, change_path=True)
    installer.uninstall(purge=True)
    assert files_in(user) == sorted([*theirs, *(str(home.relative_to(user) / name) for name in own)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "does not exist"),
        (["/"], "not a checkout"),
        (["--gpu", "x"], "not a choice of GPU"),
        (["--uninstall"], "Nothing is installed"),
    ],
)
def test_bad_arguments_change_nothing(user, arguments, message):
    result = run(*arguments)
    assert result.returncode == 1 and message in result.stderr and not any(user.iterdir())


def test_shellcheck_passes():
    subprocess.run([shutil.which("shellcheck", path=Path(sys.executable).parent), SCRIPT], check=True)
