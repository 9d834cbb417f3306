"""What this machine's CPU, RAM and disks can do: measured once, kept, renewed, and corrected while serving."""

from edgeserve.placement.profile.node import learn, local_node

__all__ = ["learn", "local_node"]
