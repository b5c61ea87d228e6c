"""From files to a clean, split and audited dataset, whatever the label format."""
