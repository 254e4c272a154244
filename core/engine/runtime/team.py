"""The ranks of a replica, as one of them sees them."""

from collections.abc import Sequence

from torch import Tensor

from engine.plugin import Peers, Plan
from engine.plugin.peers import ALONE


class Team:
    """As it stands here, a rank is all there is."""

    peers: Peers = ALONE
    """Those of its stage, once it has joined them."""

    def exchange(self, plan: Plan) -> Sequence[Plan]:
        """Every rank's, once all have called this."""
        return [plan]

    def join(self) -> None:
        """Open the connections that steps use."""

    def receive(self, state: Tensor) -> None:
        """From the stage before, in place."""
        raise NotImplementedError

    def send(self, state: Tensor) -> None:
        """To the next stage. Work that is launched later may overwrite it."""
        raise NotImplementedError
