"""Detectors that transformers loads, such as D-FINE, RT-DETR and DETR."""
