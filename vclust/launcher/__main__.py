from ..system.garbage import put_off_collection

put_off_collection()

from .detached import main  # noqa: E402

main()
