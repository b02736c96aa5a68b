"""Bill formats. To add one, write a module that defines `LAYOUTS`, and add it to `registry.FORMAT_MODULES`."""
