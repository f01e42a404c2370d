from strategies import PACFL, FedProx, WithinGroups


class Mine(PACFL, WithinGroups, FedProx):  # type: ignore[misc]
    """PACFL's groups, MFedMC's choice of uploads within them, and FedProx at the sites."""
