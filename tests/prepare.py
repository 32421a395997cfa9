"""Makes or fetches, side by side, all that the tests need from the network."""

from concurrent.futures import ThreadPoolExecutor

from . import kernels
from .debian import image
from .lab import software
from .upgrade import release

if __name__ == "__main__":
    steps = (image.obtain, software.prepare, software.unpack_grid, kernels.newer, release.install)
    with ThreadPoolExecutor() as pool:
        for step in [pool.submit(step) for step in steps]:
            step.result()
