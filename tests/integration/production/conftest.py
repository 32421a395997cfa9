from tests.support.lab.fixtures import production, production_lab

__all__ = ["production", "production_lab"]
