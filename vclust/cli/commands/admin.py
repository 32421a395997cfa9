"""`admin`."""

import os
import textwrap
from typing import Any

import click

from .. import options

_LISTS = ("etcd_servers", "munge_brokers")
_PATH = click.Path(dir_okay=False, exists=True)


@click.group(no_args_is_help=False)
def admin() -> None:
    """Set up and keep a site, as root."""


@admin.command()
@click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing.")
@click.option("--type", "kind", type=click.Choice(["local", "slurm"]), help="The backend [local].")
@click.option("--etcd-servers", metavar="HOST[:PORT],...", help="The members of the site's etcd.")
@click.option("--etcd-client-port", metavar="PORT", help="Of members that name none [2379].")
@click.option("--etcd-protocol", type=click.Choice(["http", "https"]), help="[https with a CA].")
@click.option("--etcd-ca-cert", type=_PATH, help="The CA that signed etcd's certificates.")
@click.option("--etcd-client-cert", type=_PATH, help="A certificate that every user presents.")
@click.option("--etcd-client-key", type=_PATH, help="Its key.")
@click.option(
    "--etcd-auth-type", type=click.Choice(["none", "password", "munge"]), help="[password]."
)
@click.option(
    "--etcd-is-patched",
    is_flag=True,
    help="This build of etcd has the fixes that its release lacks.",
)
@click.option("--munge-brokers", metavar="HOST[:PORT],...", help="Where vclust-broker will run.")
@click.option("--munge-socket", metavar="PATH", help="munged's socket, if not the usual one.")
@click.option(
    "--root-password-file", type=_PATH, help="For an etcd that has authentication already."
)
@click.option(
    "--sudo-group", metavar="GROUP", help="Let only this group run the helper [everyone]."
)
@click.option(
    "--etcd-compaction", type=click.Choice(["hourly", "none"]), help="By the helper [hourly]."
)
@click.option(
    "--spank-plugin", type=click.Choice(["true", "false"]), help="With --type slurm [true]."
)
def init(
    dry_run: bool,
    kind: str | None,
    root_password_file: str | None,
    etcd_is_patched: bool,
    **rest: Any,
) -> None:
    """Prepare etcd's users, roles and compaction, and write /etc/vclust.

    For --type local it also writes the sudo rules. For --type slurm it builds and installs the
    SPANK plugin.

    It can be run again. An option that is left out keeps its value from batch.yaml.
    """
    from ...admin.init import Options, Step, initialise

    settings = {}
    for name, value in options.given(rest).items():
        if name in _LISTS:
            value = [word.strip() for word in value.split(",")]
        elif name.endswith(("_cert", "_key")):
            value = os.path.abspath(value)
        settings[name.replace("_", "-")] = value
    steps = []

    def show(step: Step) -> None:
        if step.action:
            steps.append(step)
        opening = "to do: " if not step.action else "would " if dry_run else ""
        click.echo(opening + step.description)
        if step.content and (dry_run or not step.action):
            click.echo(textwrap.indent(step.content, "    "), nl=False)

    initialise(Options(kind, settings, root_password_file, etcd_is_patched), dry_run, show)
    if not steps:
        click.echo("nothing to change")


@admin.command()
@click.argument("user")
def forget(user: str) -> None:
    """Remove a user's keys from etcd, and make their password useless.

    Run it when an account is closed. It is needed only if a later account gets both that name and
    that uid, since vclust does the same by itself when a name has a new uid.
    """
    from ...admin.accounts import forget_user

    forget_user(user)
