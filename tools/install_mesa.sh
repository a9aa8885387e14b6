#!/bin/sh
# Installs Mesa's software Vulkan driver for the webgpu tests, if that needs no password.
as_root=$([ "$(id -u)" = 0 ] || echo sudo -n)
if command -v apt-get >/dev/null && $as_root true 2>/dev/null; then
  $as_root apt-get update -qq &&
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
      mesa-vulkan-drivers &&
    exit
fi
echo "There is no WebGPU adapter, so its tests can't run: install mesa-vulkan-drivers" >&2
