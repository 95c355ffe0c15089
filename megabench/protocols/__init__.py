"""The protocols, one module each, and the runner that executes them."""
