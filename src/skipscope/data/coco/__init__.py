"""Reads data sets in COCO's format: images with boxes and masks."""
