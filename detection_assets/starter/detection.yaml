# Add your own data with `detection-assets add PATH`, then delete the demo.
output: data/store
datasets:
  demo:
    format: demo  # synthetic shapes, generated on first use
    models:
      grid: {kind: grid, image_size: 192, epochs: 8}
      mask_rcnn: {kind: mask_rcnn, image_size: 160, epochs: 3, channels: 48}
