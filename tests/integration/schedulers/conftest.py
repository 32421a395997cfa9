from tests.support.lab.fixtures import either, grid, grid_lab, plain, plain_lab, site, site_lab

__all__ = ["either", "grid", "grid_lab", "plain", "plain_lab", "site", "site_lab"]
