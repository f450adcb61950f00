"""The check for a real GPU: `main` runs the `plan`, and each check is one of the `probes`."""
