"""The harness and the checks of the hardware suite. See docs/contributing/hardware.md."""
