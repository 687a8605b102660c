"""The actor, the trainer and evaluation, shared by the desktop and the device."""
