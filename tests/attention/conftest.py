from gpu_room import device, gpu_memory, nine_gigabytes  # noqa: F401
