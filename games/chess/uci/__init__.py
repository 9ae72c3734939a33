"""Our side of the UCI protocol, for chess GUIs. Nothing here imports torch."""
