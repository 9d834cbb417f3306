"""How the daemon is found and reached: its home, sockets, certificate and secrets, and the commands' client."""
