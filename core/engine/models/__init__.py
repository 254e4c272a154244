"""The model registry, the layers that families share, and one short file per family."""
