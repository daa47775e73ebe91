"""The routes. Each dialect is a package that imports no other dialect, and `routes` lists them all."""
