"""The HTTP stage. Each API dialect is a package that translates to and from the bus messages."""
