"""From a data set to each step's micro-batches: order, splitting, reading and transfer."""
