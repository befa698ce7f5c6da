"""The `Loss` contract, and the losses that are built in."""
