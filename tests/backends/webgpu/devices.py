"""The machine's WebGPU backend, and others on its adapter with devices of their own."""

import os

import pytest

import anyattn


def webgpu():
    """In CI a missing adapter is a failure."""
    try:
        return anyattn.get_backend("webgpu")
    except anyattn.BackendUnavailableError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


def dispatches_of(program):
    return [each for stage in program for each in stage.dispatches]


def private_backend(**options):
    """A backend and its device. `options` go to `Device`: wgpu enforces the limits among them."""
    webgpu()
    from anyattn.backends.webgpu.backend import backend_on
    from anyattn.backends.webgpu.device.adapters import chosen_device
    from anyattn.backends.webgpu.device.device import Device

    device = Device(chosen_device(None).adapter, **options)
    return backend_on(device), device
