"""Mask R-CNN (He et al., 2017), from torchvision's parts."""
