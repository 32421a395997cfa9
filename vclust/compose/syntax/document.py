"""The top-level keys of a file."""

from . import mounts
from .build import local_path
from .forms import listed, named, record, refused, text
from .networks import NETWORK
from .scalars import host_path
from .service import NO_MODELS, service

_INCLUDE = {
    "path": listed(local_path, may_be_single=True),
    "env_file": listed(host_path, may_be_single=True),
    "project_directory": host_path,
}
document = record(
    {
        "version": text,
        "name": text,
        "include": listed(record(_INCLUDE, "path", required=("path",)), lambda _: object()),
        "services": named(service),
        "networks": named(record(NETWORK)),
        "volumes": named(mounts.volume),
        "secrets": named(mounts.secret),
        "configs": named(mounts.config),
        "models": refused(NO_MODELS),
    }
)
