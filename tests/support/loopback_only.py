"""loopback_only.py COMMAND... runs it, but only in a network that has nothing but loopback."""

import os
import socket
import subprocess
import sys

if __name__ == "__main__":
    interfaces = [name for _, name in socket.if_nameindex()]
    if interfaces != ["lo"]:
        sys.exit(f"{sys.argv[1]} was not started, since the network has {', '.join(interfaces)}")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.execvp(sys.argv[1], sys.argv[1:])
