"""`doctor` and `rebuild`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from edgeserve.cli.options import text_option
from edgeserve.cli.status import AsJson
from edgeserve.cli.terminal import printable
from edgeserve.errors import UserError

if TYPE_CHECKING:
    from edgeserve.doctor.findings import Finding


def doctor(
    port: Annotated[str | None, text_option("N", "As you would give it to `up`.")] = None,
    interfaces: Annotated[str | None, text_option("LIST|none", "As you would give it to `up`.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check the engine, GPUs, kernels, disk, settings and network. Exits with 1 if there are problems."""
    from edgeserve.doctor.examination import examine

    findings = examine(port=port, interfaces=interfaces)
    count = sum(len(finding.problems) for finding in findings)
    report = {"problems": count, "checks": [asdict(finding) for finding in findings]}
    verdict = f"{count or 'No'} problem{'s' * (count != 1)}."
    print(json.dumps(report) if as_json else printable(f"{describe_findings(findings)}\n\n{verdict}"))
    raise typer.Exit(1 if count else 0)


def describe_findings(findings: Sequence["Finding"]) -> str:
    lines = []
    for finding in findings:
        lines.append(f"{finding.state:<8} {finding.name:<10} {finding.summary}")
        for problem in finding.problems:
            lines += [f"{'':<19} {problem.what}", f"{'':<19} Fix: {problem.fix}"]
    return "\n".join(lines)


def rebuild(
    gpu: Annotated[
        str | None,
        text_option("LIST", "auto, cpu, or some of cuda, rocm, vulkan and metal. Default: as last chosen, or auto."),
    ] = None,
) -> None:
    """Build and install the engine for this machine: with RPC, and for its GPUs."""
    from edgeserve.daemon.access.claim import find_daemon
    from edgeserve.install import engine
    from edgeserve.install.environment import Environment
    from edgeserve.install.installed import describe_build, wish_for

    environment = Environment.current()
    wish = wish_for(environment.prefix, gpu)
    try:
        environment.ensure_pip()
        wheel = engine.engine_wheel(environment, wish, retry=True)
        engine.install_engine(environment, wheel)
        engine.remember_wish(environment, gpu)
    except OSError as error:
        raise UserError(f"Cannot use {error.filename} ({error.strerror}): mend that, and run this again.") from None
    restart = " Restart the server to use it." if find_daemon() else ""
    print(f"The engine is built for {describe_build(engine.backends_in(wheel))}.{restart}", flush=True)
    if problems := engine.shortfalls(wheel, wish):
        raise UserError(" ".join(map(str, problems)))
