"""Finding, importing and managing images."""
