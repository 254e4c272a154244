"""The scheduler, the KV manager and the prefix cache. They handle integers, never tensors."""
