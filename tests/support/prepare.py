"""Makes or fetches, side by side, all that the tests need from the network."""

from concurrent.futures import ThreadPoolExecutor

from . import current_qemu, debian_image, docker_compose, kernels, release
from .lab import software

if __name__ == "__main__":
    steps = (
        debian_image.obtain,
        software.prepare,
        software.unpack_grid,
        kernels.newer,
        current_qemu.obtain,
        release.install,
        docker_compose.obtain,
    )
    with ThreadPoolExecutor() as pool:
        for step in [pool.submit(step) for step in steps]:
            step.result()
