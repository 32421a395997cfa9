"""A VM's specification, QEMU, checkpoints and warm start."""
