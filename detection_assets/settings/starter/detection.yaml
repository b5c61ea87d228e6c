# Add your own data with `detection-assets add PATH`, then delete the demo.
output: data/store
datasets:
  demo:
    format: demo  # synthetic shapes, generated on first use
    models:
      grid: {kind: grid, image_size: 192, epochs: 12}
