"""YOLOv1 (Redmon et al., 2016)."""
