"""From layouts to dispatches and their shaders. Nothing here touches a device."""
