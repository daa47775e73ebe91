"""Multimodal input processing: from image files to tiles, with Pillow alone. A model family is one file."""
