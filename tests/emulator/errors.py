"""The two ways in which a launch can fail."""


class Fault(Exception):
    """The kernel did something that a GPU would trap, or answer with garbage."""


class Unsupported(Exception):
    """The kernel holds PTX that the emulator does not know."""
