"""What all of a node's jobs share."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field

from askmesh.ports import TaskExecutor
from askmesh.settings.file import Settings
from askmesh.trading.approvals.requests import ApprovalRequests
from askmesh.trading.buyer.driver import BuyerDriver
from askmesh.trading.seller.slots import Slots
from askmesh.trading.store.sales import Sales


@dataclass(slots=True)
class NodeResources:
    buyer_driver: BuyerDriver
    sales: Sales
    approvals: ApprovalRequests
    slots: Slots
    executors: Mapping[str, TaskExecutor]
    settings: Settings
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when a sale moves, or a job begins to wait for a person."""
