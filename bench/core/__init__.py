"""Settings, errors, devices and files: what every other package builds on."""
