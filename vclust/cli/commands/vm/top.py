"""`top`."""

import click


@click.command()
def top() -> None:
    """Show what each VM uses."""
