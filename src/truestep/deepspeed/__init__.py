"""DeepSpeed: ZeRO 0 to 3, offload and its pipeline, from a configuration file of its own."""
