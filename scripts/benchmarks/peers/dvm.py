"""A free echo service on nostr-dvm. Arguments: the relay's HOST:PORT, and `defaults` or `tuned`."""

import sys
from pathlib import Path

from scripts.benchmarks.isolation import require_loopback_only

ASK_KIND, RESULT_KIND = 5050, 6050


def serve(address, mode):
    from nostr_dvm.interfaces.dvmtaskinterface import DVMTaskInterface
    from nostr_dvm.utils.dvmconfig import DVMConfig
    from nostr_dvm.utils.nip89_utils import NIP89Config
    from nostr_sdk import Keys, Kind, LogLevel

    class Echo(DVMTaskInterface):
        KIND = Kind(ASK_KIND)
        TASK = "echo"
        FIX_COST = 0

        async def is_input_supported(self, *_, **__):
            return True

        async def create_request_from_nostr_event(self, event, *_, **__):
            tags = (tag.to_vec() for tag in event.tags())
            return {"text": next(tag[1] for tag in tags if tag[0] == "i")}

        async def process(self, request):
            return request["text"]

    # On the class, since the library makes more instances of its own.
    DVMConfig.RELAY_LIST = DVMConfig.SYNC_DB_RELAY_LIST = [f"ws://{address}"]
    DVMConfig.ANNOUNCE_RELAY_LIST = DVMConfig.NUTZAP_RELAYS = [f"ws://{address}"]
    DVMConfig.LNBITS_URL = DVMConfig.SUBSCRIPTION_MANAGEMENT = f"http://{address}"
    DVMConfig.NUZAP_MINTS = []
    config, announcement = DVMConfig(), NIP89Config()
    config.PRIVATE_KEY, announcement.DTAG = Keys.generate().secret_key().to_hex(), "echo"
    if mode == "tuned":
        config.SEND_FEEDBACK_EVENTS = False
        config.LOGLEVEL = LogLevel.ERROR
    Path("db").mkdir()
    service = Echo("echo", config, announcement)
    service.run()
    service.nostr_dvm_thread.join()


if __name__ == "__main__":
    require_loopback_only()
    serve(*sys.argv[1:])
