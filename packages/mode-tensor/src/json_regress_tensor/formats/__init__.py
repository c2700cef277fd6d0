"""Which files hold tensors, told without importing numpy."""

INDEX = ".safetensors.index.json"
TORCH = (".pt", ".pth")
BINARY = (".npy", ".npz", ".safetensors", INDEX, *TORCH)

MAX_HEADER_BYTES = 100_000_000
"""The limit of the safetensors format."""


def starts_as_safetensors(start: bytes) -> bool:
    """A 64-bit length, and a brace."""
    return start[4:9] == b"\0\0\0\0{"
