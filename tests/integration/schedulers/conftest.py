from tests.support.lab.fixtures import (
    either,
    grid,
    grid_lab,
    plain,
    plain_lab,
    production,
    production_lab,
    production_site,
    production_site_lab,
    site,
    site_lab,
)

__all__ = [
    "either",
    "grid",
    "grid_lab",
    "plain",
    "plain_lab",
    "production",
    "production_lab",
    "production_site",
    "production_site_lab",
    "site",
    "site_lab",
]
