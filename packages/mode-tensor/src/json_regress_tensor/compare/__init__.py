"""From two inputs to findings: pairing by name, running the kernel, and calibrating."""
