"""Makes QEMU's dump of a VM's physical memory into a core file for gdb and crash."""
