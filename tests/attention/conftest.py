from gpu_room import device  # noqa: F401
