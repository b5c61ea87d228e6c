"""Each asset's work as a plain function on the store, usable without Dagster."""
