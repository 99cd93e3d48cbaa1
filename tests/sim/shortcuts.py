"""Stand-ins for work that takes time and decides nothing, so that a seed is cheap."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from askmesh.protocol.nostr.keys import Keys
from askmesh.protocol.wire import Wire, sha256
from tests.sim import later


class CheapKeys(Keys):
    def __init__(self, secret):
        self.secret, self.public = secret, sha256(secret)

    def sign(self, digest):
        return digest.hex() + self.public

    def conversation_key(self, peer):
        return (int(self.public, 16) ^ int(peer, 16)).to_bytes(32)


_CIPHERS = {
    "askmesh.protocol.nostr.events.is_signed": lambda digest, sig, key: sig == digest.hex() + key,
    "askmesh.protocol.nostr.nip44.encrypt": lambda plaintext, _: plaintext.decode(),
    "askmesh.protocol.nostr.nip44.decrypt": lambda payload, _: payload.encode(),
}


@contextmanager
def shortcuts(*, real_ciphers=False):
    with ExitStack() as stack:
        stack.enter_context(patch.object(Wire, "encode", later.encode))
        for name, stand_in in () if real_ciphers else _CIPHERS.items():
            stack.enter_context(patch(name, stand_in))
        yield
