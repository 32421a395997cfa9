import signal

from hypothesis import HealthCheck, settings

from .support.fixtures import account, base, first_use, imaged, one, user, vms

__all__ = ["account", "base", "first_use", "imaged", "one", "user", "vms"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Under nohup or `&` these are ignored, and every command that a test starts would inherit that.
for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)
