from tests.support.site.fixtures import bare, installation, lab, site

__all__ = ["bare", "installation", "lab", "site"]
