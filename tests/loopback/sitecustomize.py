"""Refuses, before any packet is sent, every connection and look-up that is not to loopback."""

import ipaddress
import sys


def is_loopback(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host in (None, "localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def audit(event, args):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        host = args[1][0] if isinstance(args[1], tuple) else None  # a path is a Unix socket
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = args[0]
    else:
        return
    if not is_loopback(host):
        raise PermissionError(f"Tests may talk only to loopback, not to {host!r}.")


def install():
    sys.addaudithook(audit)


if __name__ == "sitecustomize":
    install()
