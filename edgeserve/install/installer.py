"""What install.sh and install.ps1 do. They import this from the checkout or wheel that is to be installed."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from edgeserve.errors import UserError
from edgeserve.install import engine, shell_path
from edgeserve.install.environment import Environment
from edgeserve.install.installed import wish_for
from edgeserve.install.places import default_home, program_folder, prune, remove
from edgeserve.install.service import user_service
from edgeserve.install.wheels import build_cache

# What edgeserve keeps in its home, but for models. Users put their own files there too.
OWN_NAMES = re.compile(
    r"cache|codebooks|digests|hot|kernels|pool|profile|progress|tensors|last-model|config\.toml|logon-task\.xml"
    r"|cache\.(key|lock)|daemon\.(json|key|lock|token|turn)|api(-ca|-tls)?\.(key|pem)|(daemon|engine|worker)\.log(\.1)?"
)


def install(source: Path, gpu: str | None, change_path: bool) -> None:
    """An earlier version stays as it is, and goes on serving, until all that is slow or likely to fail is done."""
    if not (source.suffix == ".whl" or (source / "pyproject.toml").exists()):
        raise UserError("Name what to install: a checkout, a wheel or a git URL.")
    environment = Environment.at(program_folder())
    wish = wish_for(environment.prefix, gpu)
    shell_path.check_command_is_free()
    # After an upgrade of the system's Python, the environment no longer finds its packages.
    if not environment.can_run("import pip"):
        environment.create(clear=True)
    wheel = engine.engine_wheel(environment, wish)
    with tempfile.TemporaryDirectory() as scratch:
        print("Fetching the libraries that edgeserve needs.", flush=True)
        environment.pip("wheel", "--wheel-dir", scratch, wheel, source)
        [package] = Path(scratch).glob("edgeserve-*.whl")
        print(f"Installing them into {environment.prefix}.", flush=True)
        was_serving = _stop_server(environment)
        environment.pip("install", "--force-reinstall", "--no-deps", *Path(scratch).glob("*.whl"))
    engine.remember_wish(environment, gpu)
    how_to_start = shell_path.add_command(change_path)
    for problem in engine.shortfalls(wheel, wish):
        print(problem, file=sys.stderr)
    if (service := user_service()).is_installed():
        with suppress(UserError):
            service.start()
            how_to_start, was_serving = "Its service has been started again.", False
    print(f"Installed edgeserve {package.name.split('-')[1]}.{' The server was stopped.' * was_serving} {how_to_start}")


def uninstall(purge: bool) -> None:
    if not (purge or program_folder().exists()):
        # The home and the builds may be those of a checkout.
        raise UserError(f"Nothing is installed in {program_folder()}. With --purge, its data is deleted all the same.")
    user_service().remove()
    _stop_server(Environment.at(program_folder()))
    shell_path.remove_command()
    notes = _clear_home(purge)
    for path in [*build_cache().glob("wheel-*"), program_folder()]:
        remove(path)
    prune(build_cache())
    print("Uninstalled edgeserve.", *notes, sep="\n")


def _clear_home(purge: bool) -> list[str]:
    """Only the default one: a folder of the user's choosing may hold anything. Returns what is to be said."""
    home = default_home()
    chosen = Path(os.environ.get("EDGESERVE_HOME") or home).expanduser().absolute()
    spared = {folder for folder in (home, chosen) if folder != home or home.is_symlink()}
    notes = [f"{folder} is a home that you chose, so it is left as it is." for folder in spared if folder.exists()]
    if home in spared or not home.is_dir():
        return notes
    for path in list(home.iterdir()):
        is_ours = OWN_NAMES.fullmatch(path.name) or (purge and path.name == "models")
        if is_ours and not chosen.is_relative_to(path):
            remove(path)
    prune(home)
    if (home / "models").exists():
        notes.append(f"Its models are kept in {home}. `--uninstall --purge` deletes them.")
    others = sorted(path.name for path in home.glob("*") if path.name != "models")
    return notes + [f"What it did not make is left in {home}: {others}"] * bool(others)


def _stop_server(environment: Environment) -> bool:
    """Whether one was running. It imports late, and would mix two versions."""
    if (service := user_service()).is_installed():
        service.stop()
    if not environment.python.exists():
        return False
    down = subprocess.run([environment.python, "-I", "-m", "edgeserve", "down"], capture_output=True)
    return down.stdout.startswith(b"Stopped")


def main(source: str, *arguments: str) -> None:
    parser = argparse.ArgumentParser(
        "install.ps1" if os.name == "nt" else "install.sh",
        usage="%(prog)s [SOURCE] [OPTION ...]",
        description="Installs or upgrades edgeserve for this user. SOURCE is a checkout, a wheel or a git URL.",
        allow_abbrev=False,
    )
    parser.add_argument("--gpu", metavar="LIST", help="auto, cpu, or some of cuda, rocm, vulkan and metal")
    parser.add_argument("--no-path", action="store_true", help="do not change the PATH")
    parser.add_argument("--uninstall", action="store_true", help="remove all of edgeserve but its models")
    parser.add_argument("--purge", action="store_true", help="with --uninstall: remove its models too")
    options = parser.parse_args(arguments)
    if options.purge and not options.uninstall:
        parser.error("--purge goes with --uninstall")
    # pip's cache would be left behind, and it would count what is on PYTHONPATH as installed.
    os.environ |= {"PIP_NO_CACHE_DIR": "1", "PYTHONPATH": ""}
    try:
        if options.uninstall:
            uninstall(options.purge)
        else:
            install(Path(source).absolute(), options.gpu, not options.no_path)
    except UserError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"Cannot use {error.filename} ({error.strerror}): mend that, and run this again.")
    except KeyboardInterrupt:
        sys.exit("Stopped: run this again to finish.")
