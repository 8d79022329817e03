"""The front end of ``jit``: its scope, and its stand-ins for Python numbers and for what masks pick."""
