"""Compare tensors in JSON, npy, npz, safetensors and torch files."""
