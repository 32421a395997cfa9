"""Trying again after a conflict. The helper uses this without gRPC."""

import random
import time

ATTEMPTS = 50


def back_off(attempt: int) -> None:
    """Pause for a random time that grows, so that writers who collided do not collide again."""
    time.sleep(random.uniform(0, min(0.5, 0.004 * 2 ** min(attempt, 10))))
