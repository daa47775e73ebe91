"""From image files to tiles, with Pillow alone. A family of vision models is a `Tiler`."""
