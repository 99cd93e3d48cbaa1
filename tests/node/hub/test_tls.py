"""The hub behind a TLS proxy that rewrites Host, with a certificate from a CA made here."""

import asyncio
import contextlib
import datetime
import os
import re
import ssl
import sys

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from askmesh.errors import Unavailable
from askmesh.planes.blobs.store import BlobStore
from askmesh.planes.relay.pool import RelayPool
from tests.support.hubs import ALICE, hub_in, until

# In a process of its own, since the trusted CAs are read once.
CLIENT = """
import asyncio, pathlib, sys
from askmesh.planes.blobs.store import BlobStore
from askmesh.planes.relay.pool import RelayPool
from tests.support.hubs import ALICE, BOB, note
async def main(address, folder):
    async with RelayPool([f"wss://{address}"], ALICE) as relays:
        await relays.publish(note("over tls"))
        print((await relays.query([{}]))[0].content)
    async with BlobStore([f"https://{address}"], ALICE, folder / "alice") as blobs:
        body = await blobs.put(bytes(100_000))
    async with BlobStore([f"https://{address}"], BOB, folder / "bob") as blobs:
        print(len(await blobs.read(body)))
asyncio.run(main(sys.argv[1], pathlib.Path(sys.argv[2])))
"""


def certificate(name, key, issuer_key, *extensions):
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    subject, issuer = (x509.Name.from_rfc4514_string(f"CN={each}") for each in (name, "CA"))
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
    )
    for extension in (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()),
    ):
        builder = builder.add_extension(extension, critical=False)
    for extension in extensions:
        builder = builder.add_extension(extension, critical=True)
    return builder.sign(issuer_key, hashes.SHA256()).public_bytes(Encoding.PEM)


def server_context(folder):
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    signs_certificates = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
    ca = certificate("CA", ca_key, ca_key, x509.BasicConstraints(True, None), signs_certificates)
    names = x509.SubjectAlternativeName([x509.DNSName("localhost")])
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (folder / "ca.pem").write_bytes(ca)
    (folder / "server.pem").write_bytes(certificate("localhost", key, ca_key, names) + secret)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem")
    return context


async def forward(reader, writer):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while data := await reader.read(2**16):
            writer.write(re.sub(rb"\r\nHost: [^\r]*", b"\r\nHost: upstream", data))


@pytest.fixture
async def address(tmp_path):
    async def serve(reader, writer):
        hub_reader, hub_writer = await asyncio.open_connection("127.0.0.1", hub.port)
        await asyncio.gather(forward(reader, hub_writer), forward(hub_reader, writer))

    async with hub_in(tmp_path) as hub:
        proxy = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=server_context(tmp_path))
        yield f"localhost:{proxy.sockets[0].getsockname()[1]}"
        proxy.close()


async def test_events_and_blobs_go_through_the_proxy(address, tmp_path, pytestconfig):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", CLIENT, address, tmp_path),
        env={**os.environ, "SSL_CERT_FILE": str(tmp_path / "ca.pem")},
        cwd=pytestconfig.rootpath,
        stdout=asyncio.subprocess.PIPE,
    )
    assert (await process.communicate())[0] == b"over tls\n100000\n"


async def test_a_certificate_from_an_unknown_ca_is_refused(address, tmp_path):
    async with RelayPool([f"wss://{address}"], ALICE) as relays:
        await until(lambda: "certificate verify failed" in relays.trouble)
    async with BlobStore([f"https://{address}"], ALICE, tmp_path / "cache") as blobs:
        with pytest.raises(Unavailable, match="certificate verify failed"):
            await blobs.put(bytes(100_000))
