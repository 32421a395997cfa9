"""`net`."""

import click


@click.group(no_args_is_help=False)
def net() -> None:
    """Partition, delay, drop, throttle and capture the VMs' traffic."""
