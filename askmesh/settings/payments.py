"""`[payments]`: ecash, and trade with strangers."""

from askmesh.settings.base import Section


class PaymentSettings(Section):
    mints: tuple[str, ...] = ()
    new_seller_msat: int = 100_000
    """The most that a stranger with no history is trusted with."""
    outstanding_msat: int = 1_000_000
    """The most ecash that this node has out on child asks at once."""
