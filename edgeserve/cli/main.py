"""The `edgeserve` command. Its modules import the rest of the program only when a command runs, so help is quick."""

import os
import signal
import sys

import typer

from edgeserve.cli import cache, chat, completion, doctor, key, models, pool, serve, service, status, top, verify
from edgeserve.cli.bench.command import bench
from edgeserve.cli.launch.command import launch
from edgeserve.cli.plan.command import plan
from edgeserve.cli.terminal import printable
from edgeserve.errors import UserError
from edgeserve.up.signals import interrupt, on_stop_signals

app = typer.Typer(
    help="Serve Mixture-of-Experts models on the machines that you own.",
    no_args_is_help=True,
    add_completion=False,
    # Importing rich's help formatter takes longer than everything else together.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
COMMANDS = (
    serve.up,
    serve.down,
    status.status,
    top.top,
    status.memory,
    key.key,
    cache.cache,
    chat.chat,
    models.pull,
    models.models,
    models.rm,
    plan,
    verify.verify,
    bench,
    pool.invite,
    pool.join,
    pool.peers,
    pool.forget,
    completion.completion,
    doctor.doctor,
    doctor.rebuild,
    service.service,
)
for command in COMMANDS:
    app.command()(command)
app.command(context_settings={"ignore_unknown_options": True})(launch)


def main() -> None:
    if line := os.environ.get(completion.LINE_VARIABLE):
        sys.stdout.writelines(f"{word}\n" for word in completion.complete(app, line))
        return
    try:
        on_stop_signals(interrupt)
        app(prog_name="edgeserve")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except UserError as error:
        print(printable(" ".join(str(error).splitlines())), file=sys.stderr)
        sys.exit(1)


if __name__ == "__main__":
    main()
