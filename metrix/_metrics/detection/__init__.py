"""COCO's figures for a detector of boxes."""
