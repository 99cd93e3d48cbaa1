"""What nodes say to each other. Nothing here touches a clock, a socket or a disk."""
