import os


def python_path_with(folder):
    """A PYTHONPATH that starts with the folder, and still finds dependencies installed through it."""
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
