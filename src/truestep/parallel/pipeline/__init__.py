"""Pipeline parallelism: each rank holds one stage of the model."""
