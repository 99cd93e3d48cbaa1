"""Keeps a stranger's URL from reaching this machine or its network."""

import errno
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any

_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
_IETF = ip_network("192.0.0.0/24")  # older Pythons call most of it global


def is_public(host: str) -> bool:
    address = ip_address(host)
    if isinstance(address, IPv6Address):
        carried = address.ipv4_mapped or address.sixtofour
        if address in _NAT64:
            carried = IPv4Address(address.packed[-4:])
        if carried is None:
            return address in _UNICAST and address.is_global
        address = carried
    return address.is_global and not address.is_multicast and address not in _IETF


def public_socket(address_info: tuple[Any, ...]) -> socket.socket:
    """Checks the very address about to be dialled, so a name cannot change its answer later."""
    family, kind, protocol, _, address = address_info
    if not is_public(address[0]):
        raise OSError(errno.EACCES, "not a public address")
    return socket.socket(family, kind, protocol)
